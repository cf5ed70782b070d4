"""Bring every matmul of the tokens' vectors with a weight to ``linear``.

    addmm(b, x, W)                  linear(x, t(W), b)
    x @ W                   ->      linear(x, t(W))
    x @ W.T                         linear(x, W)

Sharding, quantization and repacking then know only one form, through ``analysis/projections.py``.
"""

from torch import fx
from torch.fx import Node

from ..analysis.projections import weighs_tokens
from ..ir import before, graphs
from ..ir.nodes import aten, dtype, op, permutation, sizes, source


def unify_projections(gm: fx.GraphModule) -> fx.GraphModule:
    for node in list(gm.graph.nodes):
        if (operands := _operands(node)) is not None:
            x, weight, bias = operands
            with before(gm, node) as emit:
                is_permuted = op(weight) in ("t", "transpose", "permute")
                is_turned = is_permuted and permutation(weight) == [1, 0]
                weight = source(weight) if is_turned else emit(aten.t.default, weight)
            graphs.substitute(node, aten.linear.default, x, weight, bias)
    return graphs.finish(gm)


def _operands(node: Node) -> tuple[Node, Node, Node | None] | None:
    """Return the input, the weight [inputs, outputs] and any bias, if a node is such a matmul."""
    if op(node) in ("matmul", "mm") and len(node.args) == 2:
        x = source(node)
        weight = source(node, 1)
        bias = None
    elif op(node) == "addmm" and not node.kwargs and sizes(source(node)) == sizes(node)[1:]:
        x = source(node, 1)
        weight = source(node, 2)
        bias = source(node)
    else:
        return None
    return (x, weight, bias) if dtype(x).is_floating_point and weighs_tokens(x, weight) else None
