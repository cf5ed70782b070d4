"""Stop a mixture of experts from copying an expert's weights for each token.

    bmm(x[:, None], weights[experts])     ->     expert_linear(x, weights, experts)[:, None]

``expert_linear`` gathers each expert's tokens, and multiplies them with its weights in place.
"""

from torch import fx
from torch.fx import Node

from sh_compile.ops.experts import EXPERT_LINEAR
from ..analysis.positions import is_positional
from ..ir import before, graphs
from ..ir.nodes import UNIT, arguments, aten, op, sizes, source, time_dims


def route_experts(gm: fx.GraphModule) -> fx.GraphModule:
    from_tokens = graphs.descendants(gm, [graphs.placeholder(gm, "tokens")])
    for node in graphs.find(gm, aten.bmm.default):
        for side in (0, 1):  # where the weights stand
            gather = source(node, side)
            x = source(node, 1 - side)
            unit = 2 - side  # the dimension in which x is a single vector
            if _gathers_experts(gather, from_tokens) and sizes(x)[unit] == UNIT:
                with before(gm, node) as emit:
                    # expert_linear takes [experts, inputs, outputs].
                    weights = emit.permute(source(gather), [0, 1, 2] if side else [0, 2, 1])
                    rows = emit(aten.select.int, x, unit, 0)
                    (experts,) = arguments(gather)["indices"]
                    routed = emit(EXPERT_LINEAR, rows, weights, experts)
                    node.replace_all_uses_with(emit(aten.unsqueeze.default, routed, unit))
                break
    return graphs.finish(gm)


def _gathers_experts(node: Node, from_tokens: set[Node]) -> bool:
    """Return whether a node is ``weights[experts]``, which picks one matrix for each token."""
    if op(node) != "index" or len(sizes(source(node))) != 3 or time_dims(source(node)):
        return False
    indices = arguments(node)["indices"]
    if len(indices) != 1 or time_dims(node) != [0]:
        return False
    # A matrix for each position is a table, whose end `bound_positions` must still see.
    return not is_positional(indices[0], from_tokens)
