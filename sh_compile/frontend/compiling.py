"""What ``torch.compiler.is_compiling()`` and ``is_exporting()`` say while a model is traced.

A model that asks may take another path for a compiler, and the path to match is the one that it
takes without. torch and transformers ask only to leave out checks that cannot be traced.
"""

import sys
from types import FrameType


def is_library(frame: FrameType) -> bool:
    """Return whether a frame runs code of torch or transformers, and not the model's own."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "transformers")


class IsCompiling(int):
    """An answer that equals False, and is false to the model's own code but true to libraries."""

    was_asked = False  # by the model's own code

    def __bool__(self) -> bool:
        if is_library(sys._getframe(1)):
            return True
        self.was_asked = True
        return False
