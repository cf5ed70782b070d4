"""Proofs about the keys that a score formula hides.

A *score formula* says what an attention does to one score before the softmax, in terms of the raw
``score`` and the positions ``query`` and ``key`` (``ops/formula.py``). It *hides* a key if it gives
-inf there, or adds a number so negative that the softmax gives the key no weight.

A proof assumes a range for the *distance* ``query - key``, and simplifies the formula:

    where(le(key, query), score, -inf), at distances below 0    ->    -inf, so it is causal

No position is tried, so a window of 4096 cannot pass for a causal mask. A *span* is the chunk
length of chunked attention, where a query sees only the keys of its own aligned chunk.
"""

import bisect
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sh_compile.ops.formula import (
    KEY,
    LENGTH,
    QUERY,
    SCORE,
    Apply,
    Formula,
    Number,
    PerHead,
    evaluate,
    rewrite,
    walk,
)
from .algebra import affine, call, is_known, known

FAR = 2**31  # further than any two positions are apart
# -1e4 is the mildest number that models add to hide a score. bfloat16 rounds it to -9984.
VANISHING = -1e4 * 0.99
# A constant beside a position, as in `key - 20000`, hides a key only if it is at least this low.
BELOW_ANY_POSITION = -1e8
WHOLE_ROWS = 1024  # for at most so many queries, all keys are searched for one that is visible


class MaskProver:
    """Proves which keys a score formula hides. ``tables`` are the tensors that it reads."""

    def __init__(self, formula: Formula, tables: Sequence[Tensor]) -> None:
        self.formula = formula
        self.tables = tables
        self.diagonals = functools.cache(lambda number: _diagonals(tables[number]))

    def hides(self, near: int, far: int) -> bool:
        """Return whether the score is shown to vanish wherever ``near <= query - key <= far``."""
        return self._hidden(near, far)

    def find_window(self) -> int:
        """Return the least distance from which on all keys are hidden, or ``FAR``."""
        return 1 + bisect.bisect_left(range(1, FAR), True, key=lambda d: self.hides(d, FAR))

    def shows_own_key(self, span: int | None) -> bool:
        """Return whether every query is shown to see its own key, and so sees at least one.

        That holds if no number that is left in the formula at distance 0 is large enough to hide.
        """
        for part in walk(self.assume(0, 0, span)):
            if isinstance(part, Apply) and part.op == "table" and isinstance(part.args[0], int):
                part = float(self.tables[part.args[0]].double().abs().max())
            numbers = part.values if isinstance(part, PerHead) else [part]
            if any(isinstance(x, Number) and abs(x) >= -VANISHING for x in numbers):
                return False
        return True

    def find_span(self) -> int | None:
        """Return the chunk length, if positions see each other only within aligned chunks."""
        spans = {span for part in walk(self.formula) if (span := _span(part))}
        return next((s for s in spans if self._hidden(0, FAR, s, same_span=False)), None)

    def assume(
        self, near: int, far: int, span: int | None = None, same_span: bool = True
    ) -> Formula:
        """Return the formula, simplified on the assumption ``near <= query - key <= far``.

        If a ``span`` is given, ``same_span`` says whether query and key lie in one chunk of that
        length.
        """

        def rule(part: Formula) -> Formula:
            if not isinstance(part, Apply):
                return part
            if (size := _span(part)) and (size == span or near >= size):
                # Positions that are a whole chunk apart never share one.
                share_a_chunk = same_span and size == span
                return share_a_chunk if part.op == "eq" else not share_a_chunk
            if part.op == "table":
                return self._table(part, near, far)
            if part.op in ("lt", "le", "gt", "ge", "eq", "ne"):
                return _compare(part, near, far)
            if part.op == "abs" and (ends := _ends(part.args[0], near, far)):
                if min(ends) >= 0 or max(ends) <= 0:
                    return part.args[0] if min(ends) >= 0 else call("neg", part.args[0])
            return call(part.op, *part.args)

        return rewrite(self.formula, rule)

    def _hidden(self, near: int, far: int, span: int | None = None, same_span: bool = True) -> bool:
        def greatest(table: Apply) -> float:
            """Return the greatest number that a table adds at these distances, but at most 0."""
            values = self._bounds(table, near, far)
            return 0 if values is None else min(float(values.max()), 0)

        return _offset(self.assume(near, far, span, same_span), greatest) <= VANISHING

    def _table(self, part: Apply, near: int, far: int) -> Formula:
        """Replace a read of a table by a number, if all entries at these distances are equal."""
        values = self._bounds(part, near, far)
        return known(values) if values is not None and (values == values[0, 0]).all() else part

    def _bounds(self, part: Apply, near: int, far: int) -> Tensor | None:
        """Return the least and greatest value on each diagonal of a table within the distances.

        The result is [diagonals, 2], or None unless the table is read by query and key. A table is
        finite, so all of it is checked. It may have heads before those two dimensions, and the
        bounds are over all heads.
        """
        number, *index = part.args
        if len(index) < 2 or not all(map(is_known, index[:-2])):
            return None
        if (ends := _ends(call("sub", *index[-2:]), near, far)) is None:
            return None
        shape = self.tables[number].shape[-2:]  # type: ignore[index]
        if not all(map(_is_never_negative, index[-2:], shape)):
            return None  # a negative index counts from the end, and lands on another diagonal
        first, bounds = self.diagonals(number)
        start, end = (int(min(max(d - first, 0), len(bounds) - 1)) for d in ends)
        return bounds[start : end + 1]


def first_empty_row(formula: Formula, tables: Sequence[Tensor], queries: int) -> int:
    """Return the first of so many queries that may see no key in a head, or else ``queries``."""
    device = tables[0].device if tables else None

    def sees_none(query: Tensor, keys: Tensor) -> Tensor:  # [Q, 1] and [Q, K] -> [Q]
        variables = {"score": torch.zeros((), device=device), "query": query, "key": keys}
        scores = evaluate(formula, variables, tables, (-1, 1, 1)) + 0 * keys[None]
        return ~(scores > VANISHING).any(2).all(0)

    at = torch.arange(queries, device=device)[:, None]
    # Nearly every mask shows a query its own key, the one before, or the first.
    likely = torch.cat([at, (at - 1).clamp_min(0), 0 * at], 1)
    for tried, query in enumerate(at[sees_none(at, likely), 0].tolist()):
        if tried == WHOLE_ROWS or sees_none(at[query, None], at[: query + 1].T):
            return query
    return queries


def _offset(formula: Formula, greatest: Callable[[Apply], float]) -> float:
    """Return the constant that a formula adds to the score, or 0 if none is found.

    Where the formula has two branches, the greater of their constants counts. ``greatest`` gives
    the constant for a read of a table.
    """
    if not isinstance(formula, Apply):
        return formula if isinstance(formula, Number) else 0
    terms = affine(formula) or {}
    last = formula.args[-1]
    if (
        SCORE not in terms
        and terms.keys() & {QUERY, KEY}
        and terms.get(None, 0) > BELOW_ANY_POSITION
    ):
        return 0
    of = functools.partial(_offset, greatest=greatest)
    if formula.op == "table":
        return greatest(formula)
    if formula.op in ("add", "float", "bfloat16", "float16"):
        return sum(map(of, formula.args))
    if formula.op in ("where", "maximum"):
        return max(map(of, formula.args[-2:]))
    if formula.op == "sub":
        return of(formula.args[0]) - (last if isinstance(last, Number) else 0)
    if formula.op in ("mul", "div") and isinstance(last, Number) and last > 0:
        return of(formula.args[0]) * (last if formula.op == "mul" else 1 / last)
    return 0


def _is_never_negative(index: Formula, size: int) -> bool:
    """Return whether an index into a dimension of this size is shown to be at least 0."""
    if (terms := affine(index)) is None:
        return False
    # As in table[-T:], whose index is `size - T + position`. `positions.table_ends` limits T to the
    # lengths at which that is not negative.
    if terms.get(LENGTH) == -1 and terms.get(None, 0) >= size:
        del terms[LENGTH]
    return all(coefficient >= 0 for coefficient in terms.values())


def depends_on_distance_alone(part: Apply, tables: Sequence[Tensor]) -> bool:
    """Return whether a table is read at (query + n, key + n), and is the same for every n."""
    number, *index = part.args
    if not isinstance(number, int) or len(index) < 2 or any(LENGTH in walk(i) for i in index[:-2]):
        return False
    table = tables[number]
    offsets = [affine(call("sub", i, at)) for i, at in zip(index[-2:], (QUERY, KEY), strict=True)]
    if offsets[0] is None or offsets[0] != offsets[1] or {QUERY, KEY} & offsets[0].keys():
        return False
    if not all(map(_is_never_negative, index[-2:], table.shape[-2:])):
        return False
    return torch.equal(table[..., 1:, 1:], table[..., :-1, :-1])


def _diagonals(table: Tensor) -> tuple[int, Tensor]:
    """Return a table's least ``row - column``, and the least and greatest entry of each diagonal.

    The second result is [diagonals, 2], in the order of ``row - column``.
    """
    rows, columns = table.shape[-2:]
    bounds = [torch.stack(table.diagonal(-d, -2, -1).aminmax()) for d in range(1 - columns, rows)]
    return 1 - columns, torch.stack(bounds).cpu()


def _ends(formula: Formula, near: int, far: int) -> tuple[float, float] | None:
    """Return the least and greatest value of an affine formula, at these distances and any key."""
    terms = affine(formula)
    if terms is None or not set(terms) <= {QUERY, KEY, None}:
        return None
    # With query = key + distance, the formula is slope * distance + drift * key + offset.
    slope = terms.get(QUERY, 0)
    offset = terms.get(None, 0)
    drift = slope + terms.get(KEY, 0)
    corners = [slope * d + drift * key + offset for d in (near, far) for key in (0, FAR)]
    return min(corners), max(corners)


def _compare(part: Apply, near: int, far: int) -> Formula:
    """Replace a comparison by True or False, if it comes out the same at all these distances."""
    if ends := _ends(call("sub", *part.args), near, far):
        first, last = (call(part.op, end, 0) for end in ends)
        # `x == 0` may be false at both ends of a range, and true inside it.
        crosses = part.op in ("eq", "ne") and min(ends) < 0 < max(ends)
        if first == last and not crosses:
            return first
    return call(part.op, *part.args)


def _span(part: Formula) -> int | None:
    """Return ``n`` if the formula compares ``query // n`` with ``key // n``."""
    if not isinstance(part, Apply) or part.op not in ("eq", "ne"):
        return None
    a, b = part.args
    if not (isinstance(a, Apply) and isinstance(b, Apply) and a.op == b.op == "floor_divide"):
        return None
    size = a.args[1]
    aligned = {a.args[0], b.args[0]} == {QUERY, KEY} and size == b.args[1]
    return size if aligned and isinstance(size, int) and size > 0 else None
