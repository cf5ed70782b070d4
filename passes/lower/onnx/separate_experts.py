"""Make each expert's matrix a weight of its own, so that a step reads only the chosen ones.

expert_linear(x, W, experts)     ->     linear_by_expert(x, [W[0], W[1], ...], experts)
"""

from torch import fx

from sh_compile.ops.experts import EXPERT_LINEAR, LINEAR_BY_EXPERT
from ...ir import before, graphs
from ...ir.nodes import source


def separate_experts(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, EXPERT_LINEAR):
        rows, stacked, experts = (source(node, i) for i in range(3))
        with before(gm, node) as emit:
            weights = [emit.constant(node.name, x) for x in graphs.compute(gm, stacked).detach()]
        graphs.substitute(node, LINEAR_BY_EXPERT, rows, weights, experts)
    return graphs.finish(gm)
