"""Find the position at which an index leaves its table, and the size of the vocabulary.

    embedding(table of 512 rows, arange(T) + 2)    ->    a limit of 510 tokens, in the graph's facts

The limit lets a call be refused before any work is done. An index may leave at either end:
``embedding``, ``index_select`` and ``gather`` refuse a negative one, while ``table[index]`` counts
it from the end.

Where the tokens' values decide the index, no limit can help. ONNX Runtime and Inductor would then
count a negative index from the end, although the original raises an error. So such an index is
moved past the table's end, where every back end raises one:

    embedding(table, tokens - 5)    ->    embedding(table, where(tokens - 5 < 0, rows, tokens - 5))
"""

import bisect
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from ..analysis.positions import PROBED, counts_positions, is_positional
from ..analysis.ranges import Ranges
from ..ir import before, facts, graphs
from ..ir.nodes import (
    Size,
    arguments,
    aten,
    op,
    sizes,
    source,
    time_dims,
)


class Lookup(NamedTuple):
    """A node's read of one dimension of a table, with an index for each token."""

    node: Node
    at: Node  # the index
    rows: int  # the size of the table's dimension

    @property
    def lowest(self) -> int:
        """The least index that the original accepts."""
        return -self.rows if op(self.node) == "index" else 0

    def is_shown_inside(self, ranges: Ranges) -> bool:
        low, high = ranges.of(self.at)
        return self.lowest <= low and high < self.rows


def bound_positions(gm: fx.GraphModule) -> fx.GraphModule:
    tokens = graphs.placeholder(gm, "tokens")
    lookups = [lookup for node in gm.graph.nodes for lookup in _lookups(node)]
    # The vocabulary is the smallest table that the ids index, or else the width of the logits.
    vocabularies = [lookup.rows for lookup in lookups if _unviewed(lookup.at) is tokens]
    facts(gm).vocab_size = min(vocabularies, default=sizes(source(gm.graph.output_node()))[1].fixed)

    for node in gm.graph.nodes:
        if op(node) == "slice" and counts_positions(node):
            named = arguments(node)
            rows = sizes(source(node))[named["dim"]].fixed
            reachable_rows = range(named["start"] or 0, rows, named["step"])
            _limit(gm, node, len(reachable_rows), "ends there")

    from_tokens = graphs.descendants(gm, [tokens])
    varying = graphs.descendants(gm, [tokens], sizes=True)
    ranges = Ranges(gm, varying, facts(gm).longest)
    unproved = [lookup for lookup in lookups if not lookup.is_shown_inside(ranges)]
    for lookup in unproved:
        if not is_positional(lookup.at, from_tokens):
            continue
        # An index that moves by one a token has left after 2 * rows, even if it wraps on the way.
        tried = min(max(2 * lookup.rows + 1, PROBED), facts(gm).longest)
        if (first := _first_outside(gm, lookup, tried)) is not None:
            _limit(gm, lookup.node, first, "ends there")
        elif lookup.at not in from_tokens:
            shown = max(tried, _last_shown_inside(gm, lookup, varying))
            if shown < facts(gm).longest:
                _limit(gm, lookup.node, shown, "may end there")

    for lookup in unproved:
        may_be_negative = ranges.of(lookup.at).low < 0
        if lookup.at in from_tokens and may_be_negative and lookup.lowest == 0:
            _never_wrap(gm, lookup)
    return graphs.finish(gm)


def _limit(gm: fx.GraphModule, node: Node, tokens: int, ending: str) -> None:
    facts(gm).limit_length(tokens, f"the position table of {graphs.module_path(node)} {ending}")


def _lookups(node: Node) -> list[Lookup]:
    """Return a node's reads of a dimension of fixed size, by an index for each token."""
    if op(node) not in ("embedding", "index", "index_select", "gather", "one_hot"):
        return []
    reads: list[tuple[Node | None, Size]]
    if op(node) == "one_hot":
        reads = [(source(node), sizes(node)[-1])]
    else:
        named = arguments(node)
        shape = sizes(source(node))
        if op(node) == "index":
            reads = list(zip(named["indices"], shape, strict=False))
        else:
            reads = [(named.get("index", named.get("indices")), shape[named.get("dim", 0)])]
    return [
        Lookup(node, index, size.fixed)
        for index, size in reads
        if index is not None and time_dims(index) and not size.per_token
    ]


def _unviewed(node: Node) -> Node:
    views = ("reshape", "transpose", "t", "permute", "squeeze", "unsqueeze", "_to_copy")
    return _unviewed(source(node)) if op(node) in views else node


def _first_outside(gm: fx.GraphModule, lookup: Lookup, length: int) -> int | None:
    """Compute the index at each position up to ``length``, and return the first that is outside."""

    def outside(token: int, count: int) -> Tensor:
        tokens = torch.full((1, count), token, device=facts(gm).device)
        values = graphs.compute(gm, lookup.at, tokens)
        marks = (values < lookup.lowest) | (values >= lookup.rows)
        return marks.movedim(time_dims(lookup.at)[0], 0).reshape(count, -1).any(1).cpu()

    # Texts of the first id and of the last are tried, because one may be the padding token, which
    # some models give no position. An index that is outside from the start says nothing of
    # positions.
    found = [outside(token, length) for token in (0, facts(gm).vocab_size - 1)]
    firsts = [int(marks.nonzero()[0]) for marks in found if marks.any() and not marks[0]]
    return min(firsts, default=None)


def _last_shown_inside(gm: fx.GraphModule, lookup: Lookup, varying: set[Node]) -> int:
    """Return the greatest length at which interval arithmetic keeps the index inside."""

    def may_leave(length: int) -> bool:
        return not lookup.is_shown_inside(Ranges(gm, varying, length))

    return bisect.bisect_left(range(1, facts(gm).longest + 1), True, key=may_leave)


def _never_wrap(gm: fx.GraphModule, lookup: Lookup) -> None:
    with before(gm, lookup.node) as emit:
        is_negative = emit(aten.lt.Scalar, lookup.at, 0)
        checked = emit(aten.masked_fill.Scalar, lookup.at, is_negative, lookup.rows)
    lookup.node.replace_input_with(lookup.at, checked)
