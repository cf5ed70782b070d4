"""Find the position at which a learned table runs out, and the size of the vocabulary.

The graph is not changed. The limit lets a call be refused before any work is done.
"""

import torch
from torch import fx
from torch.fx import Node

from ..analysis.positions import PROBED, counts_positions, sums_over_time
from ..ir import facts, graphs
from ..ir.nodes import arguments, dtype, is_size, is_tensor, op, sizes, source, time_dims


def bound_positions(gm: fx.GraphModule) -> fx.GraphModule:
    tokens = graphs.placeholder(gm, "tokens")
    lookups = [(node, *read) for node in gm.graph.nodes for read in _lookups(node)]
    vocabularies = [rows for _, index, rows in lookups if _unviewed(index) is tokens]
    facts(gm).vocab_size = min(vocabularies, default=sizes(source(gm.graph.output_node()))[1].fixed)

    def limit(node: Node, end: int) -> None:
        facts(gm).limit_length(end, f"the position table of {graphs.module_path(node)} ends there")

    for node in gm.graph.nodes:
        if op(node) == "slice" and counts_positions(node):
            named = arguments(node)
            rows = sizes(source(node))[named["dim"]].fixed
            limit(node, len(range(named["start"] or 0, rows, named["step"])))

    from_tokens = graphs.descendants(gm, [tokens])
    for node, index, rows in lookups:
        behind = [n for n in graphs.ancestors([index]) if not is_size(n)]
        if any(n in from_tokens and not _is_integer(n) for n in behind):
            continue  # chosen by the model, as experts are
        if any(counts_positions(n) or sums_over_time(n) for n in behind):
            if (first := _first_outside(gm, index, rows)) is not None:
                limit(node, first)
    return gm


def _lookups(node: Node) -> list[tuple[Node, int]]:
    """The indices by which a node reads a table for each token, and the table's size."""
    if op(node) not in ("embedding", "index", "index_select", "gather") or time_dims(source(node)):
        return []
    named = arguments(node)
    shape = sizes(source(node))
    if op(node) == "index":
        reads = list(zip(named["indices"], shape, strict=False))
    else:
        reads = [(named.get("index", named.get("indices")), shape[named.get("dim", 0)])]
    return [(index, size.fixed) for index, size in reads if index is not None and time_dims(index)]


def _unviewed(node: Node) -> Node:
    views = ("reshape", "transpose", "t", "permute", "squeeze", "unsqueeze", "_to_copy")
    return _unviewed(source(node)) if op(node) in views else node


def _is_integer(node: Node) -> bool:
    return is_tensor(node) and not dtype(node).is_floating_point


def _first_outside(gm: fx.GraphModule, index: Node, rows: int) -> int | None:
    length = max(rows + 1, PROBED)  # an index may grow more slowly than the position
    length = min(length, facts(gm).longest)
    outside = torch.zeros(length, dtype=torch.bool)
    for token in (0, facts(gm).vocab_size - 1):  # one may be padding, which some do not count
        values = graphs.compute(gm, index, torch.full((1, length), token, device=facts(gm).device))
        outside |= (values >= rows).movedim(time_dims(index)[0], 0).reshape(length, -1).any(1).cpu()
    return int(outside.nonzero()[0]) if outside.any() else None
