"""For which lengths a trace holds, from the guards that ``torch.export`` has left.

A guard is a condition on the number of tokens, such as ``T <= 512``, under which the model takes
the traced path.
"""

import sympy
import torch
from torch.export import ExportedProgram

from ..passes import EXAMPLE_LENGTH, LONGEST, holds_up_to
from ..report import Limit


def traced_lengths(
    program: ExportedProgram, length: torch.SymInt
) -> tuple[Limit | None, tuple[int, ...]]:
    """Return the limit up to which a trace holds, or None if it has no limit.

    Also return the lengths below the example's at which a guard fails. They are too few to refuse a
    model for, so the numerical verifier runs each of them.
    """
    symbol = length.node.expr
    env = length.node.shape_env
    guards = {guard.expr for guard in env.guards}
    guards |= {a.expr for asserts in env.deferred_runtime_asserts.values() for a in asserts}
    guards = {guard for guard in guards if guard.free_symbols == {symbol}}
    bounds = program.range_constraints[symbol]
    top = good = int(min(bounds.upper, LONGEST))
    for guard in guards:
        # table[:T] is contiguous just when it is the whole table. That is no branch of the model's.
        last = top - 1 if isinstance(guard, sympy.Ne) else top
        if (end := holds_up_to(guard, length.node.hint, last)) < last:
            good = min(good, end)

    def is_unproved(tokens: int) -> bool:
        at = {symbol: sympy.Integer(tokens)}
        return tokens < bounds.lower or not all(guard.xreplace(at) for guard in guards)

    reason = "the model's code takes another path for longer sequences"
    limit = Limit(good, reason) if good < LONGEST else None
    return limit, tuple(filter(is_unproved, range(1, min(length.node.hint, EXAMPLE_LENGTH + 1))))
