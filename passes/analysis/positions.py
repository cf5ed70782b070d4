"""How a model learns where its tokens stand, and how far that goes."""

import bisect
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from sh_compile.ops.formula import LENGTH, SCORE, Apply, Formula, evaluate, walk
from ..ir.meta import LONGEST
from ..ir.nodes import TOKENS, arguments, op, sizes, source, time_dims
from .algebra import affine

PROBED = 2**17  # positions at which an index that is not affine is tried


def counts_positions(node: Node) -> bool:
    """Return whether a node is ``arange(start, start + T)`` or ``table[start : start + T]``."""
    if op(node) not in ("arange", "slice") or [s for s in sizes(node) if s.per_token] != [TOKENS]:
        return False
    if op(node) == "slice" and time_dims(source(node)):
        return False
    named = arguments(node)
    start = named.get("start")
    return not any(isinstance(x, Node) for x in (start, named.get("step"))) and (start or 0) >= 0


def sums_over_time(node: Node) -> bool:
    """Return whether a node is a ``cumsum`` along the tokens."""
    if op(node) != "cumsum":
        return False
    return sizes(node)[arguments(node)["dim"]] == TOKENS


def table_ends(formula: Formula, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the lengths past which a score formula would read outside one of its tables."""
    for part in walk(formula):
        if isinstance(part, Apply) and part.op == "table" and isinstance(part.args[0], int):
            for index, size in zip(part.args[1:], tables[part.args[0]].shape, strict=True):
                yield from index_ends(index, range(-size, size), tables)


def index_ends(index: Formula, inside: range, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the lengths past which an index, a formula of query and key, leaves ``inside``."""
    if LENGTH in walk(index):  # it counts from the end
        yield inside.stop
    elif terms := affine(index):
        offset = terms.pop(None, 0)
        if rise := sum(slope for slope in terms.values() if slope > 0):
            yield int((inside.stop - 1 - offset) // rise) + 1
        if fall := -sum(slope for slope in terms.values() if slope < 0):
            yield int((offset - inside.start) // fall) + 1
    elif SCORE not in walk(index):
        yield from _first_outside(index, inside, tables)


def _first_outside(index: Formula, inside: range, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the first query that reads outside a table, with its oldest key or its newest.

    Each of the first ``PROBED`` queries is tried. Past them, the index is taken to keep its course.
    """
    device = tables[0].device

    def is_outside(query: Tensor) -> Tensor:
        keys = torch.stack([0 * query, query])
        variables = {"score": query.float(), "query": query, "key": keys}
        at = evaluate(index, variables, tables, (-1, 1, 1))
        marks = ((at < inside.start) | (at >= inside.stop)) & (keys >= 0)
        return marks.reshape(-1, len(query)).any(0)

    def has_left(query: int) -> bool:
        return bool(is_outside(torch.tensor([query], device=device)))

    if (marks := is_outside(torch.arange(PROBED, device=device))).any():
        yield int(marks.nonzero()[0])
    elif has_left(LONGEST - 1):
        yield bisect.bisect_left(range(LONGEST), True, lo=PROBED, key=has_left)
