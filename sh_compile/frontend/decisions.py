"""Answering Python branches on values that depend on the tokens, while a model is traced.

    if (chosen == e).any():    # skips an idle expert

A trace can follow only one side of such a branch, which is a *decision*. The default answer is that
there is work to do: a test is true, a selection is not empty, and every expert has tokens. A
decision that gets the other answer is *flipped*, and that answer implies an *absence*, such as
"this mask is all zero". ``paths.py`` traces the flipped sides too, and refuses the model unless all
compute the same.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from ..passes import Absence
from . import lines, loops

RANKINGS = ("topk", "argmax", "max", "sort", "argsort")
MOST_AT_ONE_LINE = 4096  # decisions in one call of a function; more mean a loop without end


class EndlessLoopError(Exception):
    def __str__(self) -> str:
        return "a loop's end is data-dependent"


@dataclass(frozen=True)
class Decision:
    """One branch on the tokens that a trace has met."""

    line: str  # FILE:NUMBER
    is_flipped: bool  # whether it got the other answer than the default
    absence: Absence[Tensor] | None  # what that other answer says about a tensor, if anything
    is_independent: bool  # whether the Python code keeps no record of the answer


class Constants(Protocol):
    """Knows which traced tensors have values that Python code may ask for."""

    def is_known(self, x: Tensor) -> bool: ...

    def make(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor: ...


class Decisions:
    """Answers the decisions in a model's calls. ``made`` lists those of the last call."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        # Is given a decision's number in the call and its line, and says whether to flip it.
        self.flips: Callable[[int, str], bool] = lambda number, line: False
        self.inverted: set[str] = set()  # the lines where the default answer makes the model raise
        self.begin()

    def begin(self) -> None:
        """Forget the last call."""
        self.made: list[Decision] = []
        # The absences that the answers took for granted, which `paths.py` must prove.
        self.impossible: list[Absence[Tensor]] = []
        self._experts = 0  # the number of scores in the model's last top-k or argmax
        self._negated = WeakTensorKeyDictionary()  # maps the tensor `x == 0` to x
        # For each size that depends on the data, what it means if that size is 0.
        self._symbols: dict[sympy.Symbol, Absence[Tensor]] = {}
        self._visits = Counter[tuple[FrameType, int]]()

    def call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Make a call on tensors whose values are not known, or answer it if it is a decision."""
        x = args[0] if args and isinstance(args[0], Tensor) else None
        if x is None:
            return func(*args, **kwargs)
        if name in ("__bool__", "is_nonzero") or (name == "item" and x.dtype == torch.bool):
            if x in self._negated:
                return not self._decide(Absence(self._negated[x]))
            return self._decide(Absence(x))
        options = {key for key, value in kwargs.items() if value is not None and value is not False}
        # `for e in counts.nonzero()` and `for e in chosen.unique()` decide once for each expert.
        if len(args) == 1 and options <= {"sorted", "as_tuple"}:
            if name in ("nonzero", "where") and x.ndim == 1 and isinstance(x.shape[0], int):
                found = self._experts_counted_in(x)
                like = {"dtype": torch.int64, "device": x.device}
                vector = self.constants.make(torch.tensor, found, **like)
                is_tuple = name == "where" or kwargs.get("as_tuple")
                return (vector,) if is_tuple else self.constants.make(torch.unsqueeze, vector, 1)
            if name == "unique" and x.dtype == torch.int64 and self._experts:
                found = self._experts_named_in(x)
                return self.constants.make(torch.tensor, found, dtype=torch.int64, device=x.device)
        result = func(*args, **kwargs)
        self._note(name, x, args, result)
        return result

    def condition(self, condition: torch.SymBool) -> bool | None:
        """Answer a test of a number that depends on the tokens, such as ``rows.numel() > 0``."""
        expr = condition.node.expr
        if not free_unbacked_symbols(expr):
            return None
        if (known := condition.node.shape_env._maybe_evaluate_static(expr)) is not None:
            return bool(known)
        if (if_zero := _tests_for_zero(expr)) is None:
            return self._decide(None)
        (symbol,) = expr.free_symbols
        is_positive = self._decide(self._symbols.get(symbol))
        return not if_zero if is_positive else if_zero

    def _decide(self, absence: Absence[Tensor] | None) -> bool:
        """Make and record a decision. Return False if ``absence`` holds, and otherwise True."""
        frame = lines.asking_frame(sys._getframe())
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._visits[frame, frame.f_lineno] += 1
        # With the default answer, a `while` loop would never end.
        if loops.is_while(frame) or self._visits[frame, frame.f_lineno] > MOST_AT_ONE_LINE:
            raise EndlessLoopError
        is_flipped = self.flips(len(self.made), line)
        is_inverted = line in self.inverted
        absence = None if is_inverted else absence
        is_independent = loops.keeps_no_record(frame, self._is_opaque)
        self.made.append(Decision(line, is_flipped, absence, is_independent))
        return is_flipped == is_inverted

    def _is_opaque(self, value: object) -> bool:
        """Return whether Python code can learn nothing from a value, except by a decision."""
        return isinstance(value, Tensor) and not self.constants.is_known(value)

    def _experts_counted_in(self, counts: Tensor) -> list[int]:
        """Answer ``counts.nonzero()``. Some models count one more class than they have experts."""
        size = counts.shape[0]
        experts = self._experts if 0 < self._experts < size else size
        self.impossible += [Absence(counts, entry=e) for e in range(experts, size)]
        return [e for e in range(experts) if self._decide(Absence(counts, entry=e))]

    def _experts_named_in(self, chosen: Tensor) -> list[int]:
        """Answer ``chosen.unique()``."""
        self.impossible.append(Absence(chosen, value=self._experts))
        return [e for e in range(self._experts) if self._decide(Absence(chosen, value=e))]

    def _note(self, name: str, x: Tensor, args: Any, result: Any) -> None:
        """Remember what later decisions need to know of a call."""
        if name in RANKINGS and x.ndim and x.is_floating_point() and isinstance(x.shape[-1], int):
            self._experts = x.shape[-1]
        is_zero_test = name in ("eq", "__eq__") and type(args[-1]) is int and args[-1] == 0
        is_negation = name == "logical_not" or (name == "__invert__" and x.dtype == torch.bool)
        if is_zero_test or is_negation:
            self._negated[result] = x
        if isinstance(result, torch.SymInt):  # from item()
            for symbol in free_unbacked_symbols(result):
                self._symbols.setdefault(symbol, Absence(x, if_counts=True))
        for y in (y for y in tree_leaves(result) if isinstance(y, Tensor)):
            for symbol in free_unbacked_symbols(y.shape):
                self._symbols.setdefault(symbol, Absence(y, is_empty=True))


def _tests_for_zero(expr: sympy.Basic) -> bool | None:
    """Return a condition's value at 0, if it has the opposite one at every positive number."""
    if not isinstance(expr, sympy.Rel) or len(expr.free_symbols) != 1:
        return None
    (symbol,) = expr.free_symbols
    gap = expr.lhs - expr.rhs
    if not gap.is_polynomial() or sympy.degree(gap, symbol) != 1:
        return None
    at_zero, at_one = (bool(expr.subs(symbol, n)) for n in (0, 1))
    if isinstance(expr, sympy.Eq | sympy.Ne) and gap.subs(symbol, 0) != 0:
        return None
    return at_zero if at_zero != at_one else None
