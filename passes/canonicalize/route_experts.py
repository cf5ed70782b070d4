"""Stop a mixture of experts from copying an expert's weights for each token.

bmm(x[:, None], weights[experts])     ->     expert_linear(x, weights, experts)[:, None]
"""

from torch import fx
from torch.fx import Node

from sh_compile.ops.experts import EXPERT_LINEAR
from ..ir import before, graphs
from ..ir.nodes import Size, arguments, aten, op, sizes, source, time_dims


def route_experts(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, aten.bmm.default):
        for side in (0, 1):  # where the weights stand
            gather = source(node, side)
            x = source(node, 1 - side)
            unit = 2 - side  # the dimension in which x is a single vector
            if _gathers_weights(gather) and sizes(x)[unit] == Size(0, 1):
                with before(gm, node) as emit:
                    weights = emit.permute(source(gather), [0, 1, 2] if side else [0, 2, 1])
                    rows = emit(aten.select.int, x, unit, 0)
                    (experts,) = arguments(gather)["indices"]
                    routed = emit(EXPERT_LINEAR, rows, weights, experts)
                    node.replace_all_uses_with(emit(aten.unsqueeze.default, routed, unit))
                break
    return graphs.finish(gm)


def _gathers_weights(node: Node) -> bool:
    if op(node) != "index" or len(sizes(source(node))) != 3 or time_dims(source(node)):
        return False
    return len(arguments(node)["indices"]) == 1 and time_dims(node) == [0]
