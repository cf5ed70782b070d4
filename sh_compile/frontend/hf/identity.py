"""Tell transformers' own functions from others that only share their names."""

import inspect
import sys
from pathlib import Path

import transformers

PACKAGE = Path(transformers.__file__).parent


def is_from_transformers(function: object) -> bool:
    """Return whether a function's code is transformers' own, and runs in the module that has it.

    ``functools.wraps`` can copy a function's name and module, but neither its code nor its globals.
    """
    if not inspect.isfunction(function):
        return False
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    is_at_home = module is not None and vars(module) is function.__globals__
    return is_at_home and Path(function.__code__.co_filename).is_relative_to(PACKAGE)
