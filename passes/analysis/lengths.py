"""Up to which length a condition on the number of tokens holds."""

import functools
import math

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

SCANNED = 2**20  # a condition that cannot be proved is tried at every length up to this


@functools.lru_cache(maxsize=1024)
def holds_up_to(condition: sympy.Basic, first: int, last: int) -> int:
    """Return the greatest length up to ``last`` to which a condition holds from ``first`` on."""
    if first > last or _is_proved(condition, first, last):
        return last
    names = ", ".join([*map(str, condition.free_symbols), "*_"])
    holds = eval(
        f"lambda {names}: {PythonPrinter().doprint(condition)}", {"math": math, "torch": torch}
    )
    last = min(last, SCANNED)
    return next((tokens - 1 for tokens in range(first, last + 1) if not holds(tokens)), last)


def _is_proved(condition: sympy.Basic, first: int, last: int) -> bool:
    lengths = dict.fromkeys(condition.free_symbols, ValueRanges(first, last))

    def winner(part: sympy.Expr) -> sympy.Expr:
        """Intervals cannot see that ``min(T, 512)`` is ``T``, so that is settled first."""
        sign = 1 if type(part).__name__ == "Min" else -1
        for one in part.args:
            if all(bound_sympy(sign * (other - one), lengths).lower >= 0 for other in part.args):
                return one
        return part

    condition = condition.replace(lambda part: type(part).__name__ in ("Min", "Max"), winner)
    return condition is sympy.true or bound_sympy(condition, lengths).lower is sympy.true
