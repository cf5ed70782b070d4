"""Prove each site causal, find its window, and take both out of its score formula.

    attention(score="where(bitwise_and(le(key, query), gt(key, sub(query, 8))),
                           mul(score, 0.25), -inf)")
    ->  attention(score="score", scale=0.25, causal=True, window=8)

The proof simplifies the formula on an assumption about the distance ``query - key``. If the score
vanishes for every negative distance the site is causal, and if it does from some distance on, that
is its window. What is left between the two stays in the formula, and is replayed.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.attention import attention
from sh_compile.ops.formula import (
    KEY,
    LENGTH,
    QUERY,
    SCORE,
    Call,
    Formula,
    Number,
    evaluate,
    parse,
    rewrite,
    walk,
)

from . import graphs
from .algebra import affine, call, known
from .graphs import refusal

FAR = 2**31  # further than any two positions are apart
PROBED = 2**17  # positions at which an index that is not affine is tried
VANISHING = -1e4  # the mildest number that models add to hide a score


def lift_masks(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, attention):
        table_nodes: list[Node] = list(node.kwargs["tables"])  # type: ignore[arg-type]
        tables = [graphs.attribute(gm, n) for n in table_nodes]
        formula = parse(str(node.kwargs["score"]))
        _limit_to_tables(gm, node, formula, tables)
        prover = _Prover(formula, tables)
        if not prover.hides(-FAR, -1):
            raise refusal(node, "its attention is not causal: only a decoder can be given a cache")
        if prover.hides(0, 0):
            raise refusal(node, "its attention hides each token from itself")
        span = prover.find_span()
        window = 1 + bisect.bisect_left(range(1, FAR), True, key=lambda d: prover.hides(d, FAR))
        score = prover.assume(0, window - 1, span, same_span=True)
        score = _drop_length(node, score, tables)
        score, scale = _peel_scale(score)
        score, used = _renumber_tables(score)
        node.kwargs = {
            "score": repr(score),
            "tables": [table_nodes[i] for i in used],
            "scale": scale,
            "causal": True,
            "window": window if window < FAR else None,
            "span": span,
        }
    return graphs.finish(gm)


def _hidden(formula: Formula) -> bool:
    return _offset(formula) <= VANISHING * 0.99  # 16 bits round it


def _offset(formula: Formula) -> float:
    """The number that a formula adds to the score, as a mask does; the greater of two choices."""
    if not isinstance(formula, Call):
        return formula if isinstance(formula, Number) else 0
    terms, last = affine(formula) or {}, formula.args[-1]
    if SCORE not in terms and terms.keys() & {QUERY, KEY} and terms.get(None, 0) > -1e8:
        return 0  # `key - 20000` is a position, and hides nothing
    if formula.op in ("add", "float"):
        return sum(map(_offset, formula.args))
    if formula.op in ("where", "maximum"):
        return max(map(_offset, formula.args[-2:]))
    if formula.op == "sub":
        return _offset(formula.args[0]) - (last if isinstance(last, Number) else 0)
    if formula.op in ("mul", "div") and isinstance(last, Number) and last > 0:
        return _offset(formula.args[0]) * (last if formula.op == "mul" else 1 / last)
    return 0


class _Prover:
    def __init__(self, formula: Formula, tables: Sequence[Tensor]) -> None:
        self.formula = formula
        self.diagonals = functools.cache(lambda number: _diagonals(tables[number]))

    def hides(self, near: int, far: int) -> bool:
        return _hidden(self.assume(near, far))

    def find_span(self) -> int | None:
        """The length of the aligned runs within which alone positions see each other."""
        spans = {span for part in walk(self.formula) if (span := _span(part))}
        return next((s for s in spans if _hidden(self.assume(0, FAR, s, same_span=False))), None)

    def assume(
        self, near: int, far: int, span: int | None = None, same_span: bool = True
    ) -> Formula:
        """The formula, given that ``near <= query - key <= far``."""

        def rule(part: Formula) -> Formula:
            if not isinstance(part, Call):
                return part
            if (size := _span(part)) and (size == span or near >= size):
                return (same_span and size == span) == (part.op == "eq")
            if part.op == "table":
                return self._table(part, near, far)
            if part.op in ("lt", "le", "gt", "ge", "eq", "ne"):
                return _compare(part, near, far)
            if part.op == "abs" and (ends := _ends(part.args[0], near, far)):
                if min(ends) >= 0 or max(ends) <= 0:
                    return part.args[0] if min(ends) >= 0 else call("neg", part.args[0])
            return call(part.op, *part.args)

        return rewrite(self.formula, rule)

    def _table(self, part: Call, near: int, far: int) -> Formula:
        """A table of (query, key) is finite, so each of its diagonals is checked in full."""
        number, *index = part.args
        if index not in ([QUERY, KEY], [KEY, QUERY]):
            return part
        if index[0] == KEY:
            near, far = -far, -near
        first, bounds = self.diagonals(number)
        start, end = (min(max(d - first, 0), len(bounds) - 1) for d in (near, far))
        values = bounds[start : end + 1]
        return known(values) if bool((values == values[0, 0]).all()) else part


def _diagonals(table: Tensor) -> tuple[int, Tensor]:
    """The least ``row - column``, and from there on each diagonal's least and greatest value."""
    rows, columns = table.shape
    bounds = [torch.stack(table.diagonal(-d).aminmax()) for d in range(1 - columns, rows)]
    return 1 - columns, torch.stack(bounds).cpu()


def _ends(formula: Formula, near: int, far: int) -> tuple[float, float] | None:
    """The values at both ends, of a formula that is affine in the distance."""
    terms = affine(formula)
    if terms is None or not set(terms) <= {QUERY, KEY, None}:
        return None
    slope, offset = terms.get(QUERY, 0), terms.get(None, 0)
    return (slope * near + offset, slope * far + offset) if slope == -terms.get(KEY, 0) else None


def _compare(part: Call, near: int, far: int) -> Formula:
    if ends := _ends(call("sub", *part.args), near, far):
        first, last = (call(part.op, end, 0) for end in ends)
        crosses = part.op in ("eq", "ne") and min(ends) < 0 < max(ends)
        if first == last and not crosses:
            return first
    return call(part.op, *part.args)


def _span(part: Formula) -> int | None:
    """``n``, if this compares ``query // n`` with ``key // n``."""
    if not isinstance(part, Call) or part.op not in ("eq", "ne"):
        return None
    a, b = part.args
    if not (isinstance(a, Call) and isinstance(b, Call) and a.op == b.op == "floor_divide"):
        return None
    size = a.args[1]
    aligned = {a.args[0], b.args[0]} == {QUERY, KEY} and size == b.args[1]
    return size if aligned and isinstance(size, int) and size > 0 else None


def _limit_to_tables(
    gm: fx.GraphModule, node: Node, formula: Formula, tables: list[Tensor]
) -> None:
    for part in walk(formula):
        if isinstance(part, Call) and part.op == "table" and isinstance(part.args[0], int):
            for index, size in zip(part.args[1:], tables[part.args[0]].shape, strict=True):
                terms = affine(index) or {}
                growth = sum(c for name, c in terms.items() if name is not None and c > 0)
                if LENGTH in walk(index):
                    tokens = size
                elif growth:
                    tokens = int((size - 1 - terms.get(None, 0)) // growth) + 1
                elif (tokens := _first_outside(index, size, tables)) == PROBED:
                    continue
                module = graphs.module_path(node)
                graphs.limit_length(gm, tokens, f"the mask or bias table of {module} ends there")


def _first_outside(index: Formula, size: int, tables: Sequence[Tensor]) -> int:
    """The first query that would read past a table, with its oldest key or its newest."""
    if SCORE in walk(index):
        return PROBED
    query = torch.arange(PROBED, device=tables[0].device)
    variables = {"score": query.float(), "query": query, "key": torch.stack([0 * query, query])}
    outside = (evaluate(index, variables, tables, (-1, 1, 1)) >= size) & (query >= 0)
    return int(torch.where(outside, query, PROBED).min())


def _drop_length(node: Node, formula: Formula, tables: Sequence[Tensor]) -> Formula:
    """Allow the sequence's length in one place: the offset into a linear bias that is added.

    That only shifts all of a query's scores alike, so the sequence may as well end at the query.
    """
    if LENGTH not in walk(formula):
        return formula
    if isinstance(formula, Call) and formula.op == "add":
        return call("add", *(_drop_length(node, term, tables) for term in formula.args))
    if isinstance(formula, Call) and formula.op == "table" and isinstance(formula.args[0], int):
        *others, last = formula.args[1:]
        table = tables[formula.args[0]].double()
        shift = last.args[1] if isinstance(last, Call) and last.op == "add" else None
        if (
            last == Call("add", (KEY, shift))  # type: ignore[arg-type]
            and not {QUERY, KEY, SCORE} & set(walk(shift))  # type: ignore[arg-type]
            and not any(LENGTH in walk(index) for index in others)
            and table.diff(n=2).abs().max()
            <= 8 * _epsilon(tables[formula.args[0]]) * table.abs().max()
        ):
            return rewrite(formula, lambda f: call("add", QUERY, 1) if f == LENGTH else f)
    raise refusal(node, "its attention scores depend on the length of the whole sequence")


def _epsilon(table: Tensor) -> float:
    return torch.finfo(table.dtype).eps if table.is_floating_point() else 0.0


def _peel_scale(formula: Formula) -> tuple[Formula, float]:
    """Move a factor on the raw score to the queries, which are far fewer numbers."""
    parts = list(walk(formula))
    scaled = [p for p in parts if isinstance(p, Call) and p.op == "mul" and p.args[0] == SCORE]
    if len(set(scaled)) != 1 or len(scaled) != parts.count(SCORE):
        return formula, 1.0
    if not isinstance(scale := scaled[0].args[1], Number):
        return formula, 1.0
    return rewrite(formula, lambda f: SCORE if f == scaled[0] else f), float(scale)


def _renumber_tables(formula: Formula) -> tuple[Formula, list[int]]:
    used: list[int] = []

    def rule(part: Formula) -> Formula:
        if isinstance(part, Call) and part.op == "table" and isinstance(part.args[0], int):
            used.append(part.args[0])
            return Call("table", (len(used) - 1, *part.args[1:]))
        return part

    return rewrite(formula, rule), used
