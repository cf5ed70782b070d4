"""The nodes by which a model learns its tokens' positions, and the lengths at which tables end.

A model has three ways to know where a token stands: ``arange(T)``, ``table[:T]``, and a ``cumsum``
along the tokens, where T is the number of tokens.

An attention's mask or bias may read a table by position too. It is then a part of the *score
formula*, which says what is done to one score, in terms of the positions ``query`` and ``key``
(``ops/formula.py``). The table sets a limit to the length:

    add(score, table(0, sub(query, key))), with a table of 64 entries    ->    64 tokens
"""

import bisect
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from sh_compile.ops.formula import KEY, LENGTH, QUERY, SCORE, Apply, Formula, evaluate, walk
from ..ir import graphs
from ..ir.meta import LONGEST
from ..ir.nodes import TOKENS, arguments, dtype, is_size, is_tensor, op, sizes, source, time_dims
from .algebra import Affine, affine

PROBED = 2**17  # an index that is not affine is computed at so many first positions
HEADS_FIRST = (-1, 1, 1)  # the shape in which a value for each head broadcasts over [keys, queries]


def counts_positions(node: Node) -> bool:
    """Return whether a node has one entry for each token, which follows from its position p.

    Entry p of ``arange(start, end, step)`` is ``start + step * p``, and that of the slice
    ``table[start:end:step]`` is the table's row of that number. Neither ``start`` nor ``step`` may
    depend on T, or the entry would change as the sequence grows.
    """
    if op(node) not in ("arange", "slice"):
        return False
    if [size for size in sizes(node) if size.per_token] != [TOKENS]:
        return False
    named = arguments(node)
    start = named.get("start") or 0
    if isinstance(start, Node) or isinstance(named.get("step"), Node):
        return False
    if op(node) == "arange":
        return True
    # A slice of the tokens' own vectors is a shift. A negative start counts from the table's end.
    return not time_dims(source(node)) and start >= 0


def sums_over_time(node: Node) -> bool:
    """Return whether a node is a ``cumsum`` along the tokens, as in ``mask.cumsum(-1)``."""
    if op(node) != "cumsum":
        return False
    return sizes(node)[arguments(node)["dim"]] == TOKENS


def is_positional(index: Node, from_tokens: set[Node]) -> bool:
    """Return whether an index is computed from positions, so that its table may set a limit.

    ``from_tokens`` has the nodes that depend on the tokens' values. An index that comes from
    floating-point values among those is the model's own choice, as an expert's number is.
    """
    behind = [node for node in graphs.ancestors([index]) if not is_size(node)]
    if any(node in from_tokens and not _is_integer(node) for node in behind):
        return False
    return any(counts_positions(node) or sums_over_time(node) for node in behind)


def _is_integer(node: Node) -> bool:
    return is_tensor(node) and not dtype(node).is_floating_point


def table_ends(formula: Formula, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the lengths past which a score formula would read outside one of its tables."""
    for part in walk(formula):
        if isinstance(part, Apply) and part.op == "table" and isinstance(part.args[0], int):
            table = tables[part.args[0]]
            for index, size in zip(part.args[1:], table.shape, strict=True):
                # As in Python, a negative index counts from the table's end.
                yield from index_ends(index, range(-size, size), tables)


def index_ends(index: Formula, inside: range, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the lengths past which an index leaves ``inside``. The least of them is the limit.

    The index is a formula of ``query``, ``key`` and the sequence's ``length``.
    """
    variables = set(walk(index))
    if SCORE in variables:  # the data decide, and no length can help
        return
    if LENGTH in variables:
        # As in table[-T:]. `lift_masks` will take the length out of such an index, on the ground
        # that the table changes evenly. That fails where the index wraps round from 0 to -1.
        origin = torch.zeros(1, dtype=torch.int64, device=tables[0].device)
        starts_negative = bool((_computed(index, origin, origin, tables) < 0).any())
        inside = range(inside.start, 0) if starts_negative else range(inside.stop)
    if (terms := affine(index)) is not None:
        yield from _affine_ends(terms, inside)
    else:
        yield from _first_outside(index, inside, tables)


def _affine_ends(terms: Affine, inside: range) -> Iterator[int]:
    """Yield the lengths past which an affine index leaves ``inside`` at the top, and at the bottom.

    All pairs of a query and a key count, also those that a causal mask hides, because the model
    reads the table before it masks.
    """
    per_length = terms.get(LENGTH, 0)
    for_one_token = terms.get(None, 0) + per_length  # query and key are 0, and the length is 1
    slopes = [terms.get(position, 0) for position in (QUERY, KEY)]
    # With each further token, the greatest index rises by so much, and the least one falls.
    rise = sum(slope for slope in slopes if slope > 0) + per_length
    fall = -sum(slope for slope in slopes if slope < 0) - per_length
    if rise > 0:
        yield 1 + int((inside.stop - 1 - for_one_token) // rise)
    if fall > 0:
        yield 1 + int((for_one_token - inside.start) // fall)


def _first_outside(index: Formula, inside: range, tables: Sequence[Tensor]) -> Iterator[int]:
    """Yield the position of the first query whose index is outside, if there is one.

    Each of the first ``PROBED`` queries is tried with its oldest key and with its own. That meets
    every value of an index that depends on the query, the key or their distance alone. Past those
    queries, an index that has left is taken to stay outside, so that bisection finds the first.
    """
    device = tables[0].device

    def is_outside(queries: Tensor) -> Tensor:  # [Q] -> [Q]
        keys = torch.stack([torch.zeros_like(queries), queries])
        at = _computed(index, queries, keys, tables)
        marks = (at < inside.start) | (at >= inside.stop)
        marks, _ = torch.broadcast_tensors(marks, keys)  # the index need not depend on either
        return marks.reshape(-1, len(queries)).any(0)

    def has_left(query: int) -> bool:
        return bool(is_outside(torch.tensor([query], device=device)))

    if (marks := is_outside(torch.arange(PROBED, device=device))).any():
        yield int(marks.nonzero()[0])
    elif has_left(LONGEST - 1):
        yield bisect.bisect_left(range(LONGEST), True, lo=PROBED, key=has_left)


def _computed(index: Formula, queries: Tensor, keys: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Compute an index for sequences that end at their query."""
    # No index reads the score, but `evaluate` takes its floating-point type from that variable.
    variables = {"score": queries.float(), "query": queries, "key": keys, "length": queries + 1}
    return evaluate(index, variables, tables, HEADS_FIRST)
