"""From the parsed arguments that the commands share to the options of loading and compiling."""

from argparse import Namespace
from typing import Any

from ..loading import COMPILE_OPTIONS, LoadOptions


def compile_options(args: Namespace, **overrides: Any) -> dict[str, Any]:
    """Return those arguments of ``transform`` that the user, or ``overrides``, has given."""
    options = {name: getattr(args, name, None) for name in COMPILE_OPTIONS} | overrides
    return {name: value for name, value in options.items() if value is not None}


def load_options(args: Namespace, **overrides: Any) -> LoadOptions:
    """Return how to open MODEL. ``overrides`` replace arguments of ``transform``."""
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
    """Return ``--length``, or else five budgets, or else as many tokens as the model allows."""
    return args.length or min(filter(None, [round(5 * budget), longest]))
