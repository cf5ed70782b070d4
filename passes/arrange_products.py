"""Compute each projection in the arrangement that suits the machine and the number of rows.

linear(x, W, b); addmm(b, x, W)     ->     linear_in_slabs(x, W, b, slabs), for example
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.products import Arrangement

from . import graphs
from .graphs import arguments, aten, op


def arrange_products(gm: fx.GraphModule, arrangement: Arrangement) -> fx.GraphModule:
    for node, x, weight, bias in _projections(gm):
        with graphs.before(gm, node) as emit:
            if op(node) == "addmm":
                weight = emit.shaped(None, aten.t.default, weight)
            new = gm.graph.call_function(
                arrangement.function, (x, weight, bias, *arrangement.settings)
            )
        node.replace_all_uses_with(new, propagate_meta=True)
        gm.graph.erase_node(node)
    gm.recompile()
    return gm


def projection_weights(gm: fx.GraphModule) -> list[Tensor]:
    """The weights that ``arrange_products`` affects, as views of shape [outputs, inputs]."""
    found = [(op(node), graphs.attribute(gm, weight)) for node, _, weight, _ in _projections(gm)]
    return [weight.T if kind == "addmm" else weight for kind, weight in found]


def _projections(gm: fx.GraphModule) -> list[tuple[Node, Node, Node, Node | None]]:
    found: list[Any] = [(n, *arguments(n).values()) for n in graphs.find(gm, aten.linear.default)]
    for node in graphs.find(gm, aten.addmm.default):
        bias, x, weight, beta, alpha = arguments(node).values()
        if beta == alpha == 1:
            found.append((node, x, weight, bias))
    return [p for p in found if op(p[2]) == "get_attr" and graphs.attribute(gm, p[2]).ndim == 2]
