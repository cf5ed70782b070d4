"""Compute logits only for the tokens that are asked for.

head(x)     ->     head(x[pick])
"""

from __future__ import annotations

from torch import fx
from torch.fx import Node

from . import graphs, steps
from .graphs import TOKENS, aten, is_size, op, sizes, time_dims


def pick_logits(gm: fx.GraphModule) -> fx.GraphModule:
    pick = graphs.add_input(gm, "pick")
    graphs.placeholder(gm, "count").append(pick)
    logits, _ = steps.results(gm)
    head, hidden = _head(logits)
    (length,) = graphs.find(gm, aten.sym_size.int)
    with graphs.before(gm, head[0] if head else gm.graph.output_node()) as emit:
        new = {
            hidden: emit(aten.index_select.default, hidden, time_dims(hidden)[0], pick),
            length: emit(aten.sym_size.int, pick, 0),
        }
        for node in graphs.ancestors(
            n for user in head for n in user.all_input_nodes if is_size(n)
        ):
            if is_size(node) and node not in new:
                new[node] = gm.graph.node_copy(node, new.__getitem__)
    for user in head or [gm.graph.output_node()]:
        for old in new.keys() & set(user.all_input_nodes):
            user.replace_input_with(old, new[old])
    return graphs.finish(gm)


def _head(logits: Node) -> tuple[list[Node], Node]:
    """The unbranched run of nodes from the last matrix product to the logits, and its input."""
    head: list[Node] = []
    node = logits
    while not (head and op(head[0]) in ("linear", "matmul", "mm", "addmm", "einsum")):
        timed = [n for n in node.all_input_nodes if time_dims(n)]
        if (
            len(timed) != 1
            or len(node.users) != 1
            or sizes(timed[0])[time_dims(timed[0])[0]] != TOKENS
        ):
            break
        head.insert(0, node)
        node = timed[0]
    return head, node
