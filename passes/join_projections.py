"""Make one projection of those that read the same input. This copies their weights.

linear(x, Wq); linear(x, Wk); linear(x, Wv)     ->     split(linear(x, cat(Wq, Wk, Wv)))
"""

from __future__ import annotations

import operator

import torch
from torch import fx
from torch.fx import Node

from . import graphs
from .graphs import arguments, aten, op


def join_projections(gm: fx.GraphModule) -> fx.GraphModule:
    siblings: dict[object, list[Node]] = {}
    for node in graphs.find(gm, aten.linear.default):
        x, weight, bias = arguments(node).values()
        # A weight with other users would have to be kept as well.
        if all(n is None or (op(n) == "get_attr" and len(n.users) == 1) for n in (weight, bias)):
            siblings.setdefault((x, bias is None), []).append(node)
    for nodes in siblings.values():
        if len(nodes) > 1:
            _join(gm, nodes)
    # The copy holds only the weights that are still in use.
    return graphs.clone(graphs.finish(gm))


def _join(gm: fx.GraphModule, nodes: list[Node]) -> None:
    with graphs.before(gm, nodes[0]) as emit:
        joined = []
        for name in ("weight", "bias"):
            if arguments(nodes[0])[name] is not None:
                parts = [graphs.attribute(gm, arguments(n)[name]).detach() for n in nodes]
                joined.append(emit.constant(f"joined_{name}", torch.cat(parts)))
        whole = emit(aten.linear.default, nodes[0].args[0], *joined)
        split = emit(aten.split_with_sizes.default, whole, [len(part) for part in parts], -1)
        for i, node in enumerate(nodes):
            node.replace_all_uses_with(emit(operator.getitem, split, i))
