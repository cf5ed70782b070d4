"""How a model learns where its tokens stand, and how far that goes."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from sh_compile.ops.formula import LENGTH, SCORE, Apply, Formula, evaluate, walk
from ..ir.nodes import TOKENS, arguments, op, sizes, source, time_dims
from .algebra import affine

PROBED = 2**17  # positions at which an index that is not affine is tried


def counts_positions(node: Node) -> bool:
    """Whether this is ``arange(start, start + T)`` or ``table[start : start + T]``."""
    if op(node) not in ("arange", "slice") or [s for s in sizes(node) if s.per_token] != [TOKENS]:
        return False
    if op(node) == "slice" and time_dims(source(node)):
        return False
    named = arguments(node)
    start = named.get("start")
    return not any(isinstance(x, Node) for x in (start, named.get("step"))) and (start or 0) >= 0


def sums_over_time(node: Node) -> bool:
    if op(node) != "cumsum":
        return False
    return sizes(node)[arguments(node)["dim"]] == TOKENS


def table_ends(formula: Formula, tables: Sequence[Tensor]) -> Iterator[int]:
    """The lengths at which a score formula would read past one of its tables."""
    for part in walk(formula):
        if isinstance(part, Apply) and part.op == "table" and isinstance(part.args[0], int):
            for index, size in zip(part.args[1:], tables[part.args[0]].shape, strict=True):
                terms = affine(index) or {}
                growth = sum(c for name, c in terms.items() if name is not None and c > 0)
                if LENGTH in walk(index):
                    yield size
                elif growth:
                    yield int((size - 1 - terms.get(None, 0)) // growth) + 1
                elif (tokens := _first_outside(index, size, tables)) < PROBED:
                    yield tokens


def _first_outside(index: Formula, size: int, tables: Sequence[Tensor]) -> int:
    """The first query that would read past a table, with its oldest key or its newest."""
    if SCORE in walk(index):
        return PROBED
    query = torch.arange(PROBED, device=tables[0].device)
    variables = {"score": query.float(), "query": query, "key": torch.stack([0 * query, query])}
    outside = (evaluate(index, variables, tables, (-1, 1, 1)) >= size) & (query >= 0)
    return int(torch.where(outside, query, PROBED).min())
