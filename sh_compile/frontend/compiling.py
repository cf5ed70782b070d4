"""What ``torch.compiler.is_compiling()`` and ``is_exporting()`` say while a model is traced.

A model may take another path for a compiler. The graph must match the path that the model takes
when it is run as usual, so the model's own code is told False. torch and transformers ask only to
leave out checks that cannot be traced, so they are told True.
"""

import sys
from types import FrameType


def is_library(frame: FrameType) -> bool:
    """Return whether a frame runs code of torch or transformers, and not the model's own."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "transformers")


class IsCompiling(int):
    """A result of ``is_compiling()``, whose truth depends on whose code tests it."""

    was_asked = False  # whether the model's own code has tested it

    def __bool__(self) -> bool:
        if is_library(sys._getframe(1)):
            return True
        self.was_asked = True
        return False
