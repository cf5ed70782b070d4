"""Up to which length a condition on the number of tokens holds, such as a guard of an export.

holds_up_to(T <= 512, first=13, last=2**31)    ->    512
"""

import functools
import math

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

SCANNED = 2**20  # a condition that cannot be proved is tried at every length up to this


@functools.lru_cache(maxsize=1024)
def holds_up_to(condition: sympy.Basic, first: int, last: int) -> int:
    """Return the greatest length, at most ``last``, up to which a condition holds from ``first``.

    The condition has at most one symbol. Unless it can be proved, the result is at most
    ``SCANNED``.
    """
    if first > last or _is_proved(condition, first, last):
        return last
    # sympy's own substitution would take minutes for a million lengths. `*_` takes the length if
    # the condition has no symbol.
    names = ", ".join([*map(str, condition.free_symbols), "*_"])
    holds = eval(
        f"lambda {names}: {PythonPrinter().doprint(condition)}", {"math": math, "torch": torch}
    )
    last = min(last, SCANNED)
    return next((tokens - 1 for tokens in range(first, last + 1) if not holds(tokens)), last)


def _is_proved(condition: sympy.Basic, first: int, last: int) -> bool:
    """Return whether interval arithmetic shows the condition at all lengths in the range."""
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
