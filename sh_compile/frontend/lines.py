"""Where in a model's own code something happened, as FILE:NUMBER."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx, nn

PACKAGE = Path(__file__).parents[1]
LIBRARY = Path(torch.__file__).parent
NOT_ITS_OWN = tuple(f"{folder}/" for folder in (PACKAGE, LIBRARY, LIBRARY.with_name("einops")))
OUR_CALL = str(PACKAGE / "frontend" / "decoder.py")
STANDARD = str(Path(inspect.__file__).parent)


def _innermost(frames: Iterable[tuple[str, object]]) -> str:
    """The frames come innermost first. Those past the nearest call of ours are the caller's."""
    for file, number in frames:
        if file == OUR_CALL:
            break
        is_standard = file.startswith(STANDARD) and "-packages" not in file
        if not (is_standard or file.startswith((*NOT_ITS_OWN, "<eval_with_key", "<frozen"))):
            return f"{file}:{number}"
    return ""


def of_error(error: BaseException) -> str:
    frames = [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)]
    return _innermost(reversed(frames))


def of_caller() -> str:
    return _innermost((f.f_code.co_filename, n) for f, n in traceback.walk_stack(sys._getframe()))


def of_node(node: fx.Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return _innermost(reversed(frames))


def of_model(model: object) -> str:
    """The start of its ``forward``."""
    forward = inspect.unwrap(model.forward) if isinstance(model, nn.Module) else None
    code = getattr(forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""


def own_frame(stack: traceback.StackSummary) -> traceback.StackSummary:
    """Return only the innermost frame of the model's own code, if the stack has one."""
    line = _innermost((frame.filename, frame.lineno) for frame in reversed(stack))
    own = [frame for frame in stack if f"{frame.filename}:{frame.lineno}" == line]
    return traceback.StackSummary.from_list(own[-1:])
