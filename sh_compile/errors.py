"""The errors that refuse a model. All other bad input raises a plain ``ValueError``."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

# How Python, torch on a GPU and on a CPU, and ONNX Runtime report a lack of memory.
OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|bad_alloc|Failed to allocate")
HOW_TO_CALL = (
    "If the model does not take ids as [batch, tokens] and nothing else, say how it is called, as "
    "in transform(model, call=lambda model, ids: model(ids.T).transpose(0, 1))"
)


class UnsupportedModelError(ValueError):
    """The model cannot be rewritten wholly and correctly, so it is not rewritten at all."""

    def __init__(self, module: str, operation: str, reason: str, line: str = "") -> None:
        """``line`` is the place in the model's own code, as FILE:NUMBER."""
        super().__init__(module, operation, reason)
        self.module = module
        self.operation = operation
        self.reason = reason
        self.line = line

    def __str__(self) -> str:
        line = f" (at {self.line})" if self.line else ""
        return f"cannot rewrite {self.module}, operation {self.operation}: {self.reason}{line}"


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise unless ``value`` is an integer of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, from sh_compile's '{extra}' extra: "
            f'run pip install ".[{extra}]" in a checkout ({error})'
        ) from error


def first_line(error: BaseException) -> str:
    """Summarize another library's exception in one line, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


@contextmanager
def refusing(model: str, line: str) -> Iterator[None]:
    """Turn any failure of a rewrite into an ``UnsupportedModelError``.

    An error that names no line of the model's code gets ``line``.
    """
    try:
        yield
    except UnsupportedModelError as error:
        error.line = error.line or line
        raise
    except (MemoryError, OSError, Warning):
        raise
    except Exception as error:
        reason = "it has a form that sh_compile does not foresee"
        if isinstance(error, ValueError | RuntimeError):  # others, such as IndexError, tell nothing
            reason += f" ({first_line(error)})"
        raise UnsupportedModelError(model, "forward", reason, line) from error


@contextmanager
def honest_about_memory() -> Iterator[None]:
    """Raise ``MemoryError`` in place of a refusal whose real cause is a lack of memory."""
    try:
        yield
    except UnsupportedModelError as error:
        cause = error.__cause__
        while cause is not None and not OUT_OF_MEMORY.search(f"{type(cause).__name__} {cause}"):
            cause = cause.__cause__
        if cause is None:
            raise
        raise MemoryError(f"there is not enough memory ({first_line(cause)})") from cause
