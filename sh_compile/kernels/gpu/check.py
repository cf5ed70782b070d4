"""Compares each variant of a Triton kernel with ATen before its first use.

A *variant* is a kernel as compiled for one set of constants and types. The tests cannot meet every
GPU, driver and Triton. So a variant that fails to compile, or that gives other results than ATen
does on the CPU, is never used.
"""

import threading
import warnings
from collections.abc import Callable, Hashable

import torch

from ...errors import first_line

_LOCK = threading.Lock()
_verdicts: dict[Hashable, bool] = {}


def passes_check(name: str, variant: Hashable, trial: Callable[[], None]) -> bool:
    """Tell whether a variant may run. ``trial`` is called once, and raises if it may not."""
    if variant in _verdicts:
        return _verdicts[variant]
    if torch.cuda.is_current_stream_capturing():  # a trial's results could not be read
        _warn(name, "it was first needed while a CUDA graph was being captured")
        return False
    with _LOCK:
        if variant not in _verdicts:
            failure = _failure_of(trial)
            _verdicts[variant] = failure is None
            if failure is not None:
                _warn(name, failure)
    return _verdicts[variant]


def _failure_of(trial: Callable[[], None]) -> str | None:
    try:
        with torch.autocast("cpu", enabled=False):
            trial()
    except torch.OutOfMemoryError:
        raise  # a lack of memory is no verdict on the kernel
    except Exception as error:  # Triton's compiler, ptxas and the driver raise different types
        return first_line(error)
    return None


def _warn(name: str, reason: str) -> None:
    warnings.warn(
        f"the Triton kernel for {name} is not used, so slower code runs: {reason}", stacklevel=3
    )
