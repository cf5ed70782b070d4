"""Turns a command's parsed arguments into the options for loading and compiling its model.

``arguments.py`` declares the flags. Not every command has every flag, hence ``getattr``.
"""

from argparse import Namespace
from typing import Any

from ..loading import COMPILE_OPTIONS, LoadOptions

BUDGETS_PER_PASSAGE = 5  # by default, a cache can hold a fifth of a passage


def compile_options(args: Namespace, **overrides: Any) -> dict[str, Any]:
    """Return the keywords for ``sh_compile.transform``, such as ``budget``, that flags have set.

    ``overrides`` replace the flags' values. A keyword that is None is left out, to get its default.
    """
    options = {name: getattr(args, name, None) for name in COMPILE_OPTIONS} | overrides
    return {name: value for name, value in options.items() if value is not None}


def load_options(args: Namespace, **overrides: Any) -> LoadOptions:
    """Return the options for opening ``args.model``. ``overrides`` go to ``compile_options``."""
    return LoadOptions(
        device=args.device,
        dtype=args.dtype,
        modified=getattr(args, "modified", False),
        trust_remote_code=args.trust_remote_code,
        trust_native=getattr(args, "trust_native", False),
        tensor_parallel=getattr(args, "tensor_parallel", False),
        compile_options=compile_options(args, **overrides),
    )


def passage_length(args: Namespace, budget: float, longest: int | None) -> int:
    """Return the number of tokens in each passage, a piece of ``--text`` that is measured on.

    That is ``--length`` if it is given. Otherwise it is five times ``budget``, the cache's slots
    for each KV head, but no more than ``longest``, the model's number of positions if it has one.
    """
    if args.length:
        return args.length
    default_length = round(BUDGETS_PER_PASSAGE * budget)
    if longest is None:
        return default_length
    return min(default_length, longest)
