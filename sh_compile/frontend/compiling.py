"""What ``torch.compiler.is_compiling()`` and ``is_exporting()`` say while a model is traced.

A model that asks may take another path for a compiler, and the path to match is the one that it
takes without. torch and transformers ask only to leave out checks that cannot be traced.
"""

import sys
from contextlib import AbstractContextManager
from types import FrameType
from unittest import mock

import torch


def is_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "transformers")


class Answer(int):
    """Equal to False, and false to the model's own code unless it ``admits``. True to libraries."""

    admits = was_asked = False

    def __bool__(self) -> bool:
        if is_library(sys._getframe(1)):
            return True
        self.was_asked = True
        return self.admits

    def given(self) -> AbstractContextManager[object]:
        """Only around the model's own call, since an export sets the flags itself."""
        return mock.patch.multiple(torch.compiler, _is_compiling_flag=self, _is_exporting_flag=self)
