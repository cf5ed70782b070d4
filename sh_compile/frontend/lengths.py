"""For which lengths a trace holds, from the guards that tracing has left."""

import functools

import sympy
import torch
from torch.export import ExportedProgram

from ..passes import EXAMPLE_LENGTH
from ..report import Limit


def traced_lengths(
    program: ExportedProgram, length: torch.SymInt
) -> tuple[Limit | None, tuple[int, ...]]:
    """Up to which length the trace holds, and the short lengths for which it may not."""
    symbol, env = length.node.expr, length.node.shape_env
    guards = {guard.expr for guard in env.guards}
    guards |= {a.expr for asserts in env.deferred_runtime_asserts.values() for a in asserts}
    guards = {guard for guard in guards if guard.free_symbols == {symbol}}
    bounds = program.range_constraints[symbol]
    top = int(min(bounds.upper, 2**31))

    @functools.cache
    def holds(tokens: int) -> bool:
        # table[:T] is contiguous just when it is the whole table. That is no branch of the model's.
        relevant = (g for g in guards if tokens < top or not isinstance(g, sympy.Ne))
        return tokens <= top and all(g.xreplace({symbol: sympy.Integer(tokens)}) for g in relevant)

    named = {abs(int(n)) + d for g in guards for n in g.atoms(sympy.Integer) for d in (-1, 0, 1)}
    suspects = sorted(n for n in {*range(64), *named, top, top + 1} if n > EXAMPLE_LENGTH)
    good, bad = EXAMPLE_LENGTH, next(n for n in suspects if not holds(n))
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    reason = "the model's code takes another path for longer sequences"
    doubtful = [n for n in range(1, EXAMPLE_LENGTH) if n < bounds.lower or not holds(n)]
    return Limit(good, reason) if good < 2**31 else None, tuple(doubtful)
