"""Where in a model's own code something happened, as FILE:NUMBER, for the message of a refusal.

The model's own code is any but that of sh_compile, torch, einops and Python's standard library. A
function that finds no such line returns "".
"""

import dis
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch
from torch import fx, nn

from ..errors import first_line

# Raised inside torch's tracer, these mean that it has a gap, and their text is of no use to a user.
SLIPS = LookupError, AssertionError, AttributeError, StopIteration
PACKAGE = Path(__file__).parents[1]
LIBRARY = Path(torch.__file__).parent
NOT_ITS_OWN = tuple(f"{folder}/" for folder in (PACKAGE, LIBRARY, LIBRARY.with_name("einops")))
OUR_CALL = str(PACKAGE / "frontend" / "decoder.py")  # the file that calls the user's model
STANDARD = str(Path(inspect.__file__).parent)  # Python's standard library


def _innermost(frames: Iterable[tuple[str, object]]) -> str:
    """Return the model's innermost line, from pairs of a file and a number, innermost first.

    The search stops at our call of the model, since the frames outside it belong to our caller.
    """
    for file, number in frames:
        if file == OUR_CALL:
            break
        if _is_own(file):
            return f"{file}:{number}"
    return ""


@functools.lru_cache(maxsize=1024)
def _is_own(file: str) -> bool:
    is_standard = file.startswith(STANDARD) and "-packages" not in file
    return not (is_standard or file.startswith((*NOT_ITS_OWN, "<eval_with_key", "<frozen")))


def of_error(error: BaseException) -> str:
    """Return the model's line at which an error was raised."""
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return _innermost(reversed(frames))


def comes_from_model(error: BaseException) -> bool:
    """Return whether an error was raised within a call of the user's model."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_filename == OUR_CALL for frame, _ in frames)


def of_caller() -> str:
    """Return the model's line that is running now."""
    # This runs for each traced operation, and Python works out a frame's line only when asked.
    frame: FrameType | None = sys._getframe()
    while frame is not None and (file := frame.f_code.co_filename) != OUR_CALL:
        if _is_own(file):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def of_node(node: fx.Node) -> str:
    """Return the model's line that made an exported node."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return _innermost(reversed(frames))


def of_model(model: object) -> str:
    """Return the first line of a model's ``forward``."""
    forward = inspect.unwrap(model.forward) if isinstance(model, nn.Module) else None
    code = getattr(forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def own_frame() -> traceback.StackSummary:
    """Return a stack of only the innermost frame of the model's own code, if one is running."""
    file, _, number = of_caller().rpartition(":")
    frames = [traceback.FrameSummary(file, int(number), "forward", line="")] if file else []
    return traceback.StackSummary.from_list(frames)


def asking_frame(frame: FrameType) -> FrameType:
    """Return the innermost frame, from this one outward, that is neither ours nor torch's."""
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_ITS_OWN):
        frame = frame.f_back
    return frame


def raised_on_purpose(error: BaseException) -> bool:
    """Return whether an error comes from a ``raise`` or an ``assert`` in the model's own code."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    if trace is None or error.__context__ is not None:
        return False
    code = trace.tb_frame.f_code
    is_raise = dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and bool(_innermost([(code.co_filename, trace.tb_lineno)]))


def describe_failure(error: BaseException) -> str:
    """Quote an error, unless it is a slip inside the tracer, which would tell a user nothing."""
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    is_the_models = bool(_innermost(frames[-1:]))
    if is_the_models or not isinstance(error, SLIPS):
        return first_line(error)
    return "the tracer has no rule for what this line does"
