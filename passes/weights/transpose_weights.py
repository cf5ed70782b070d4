"""Store weights as [outputs, inputs], for which matmuls are faster. This copies them.

linear(x, t(W), b)     ->     linear(x, contiguous(W.T), b)
"""

from torch import fx

from ..analysis.projections import find_projections
from ..ir import before, graphs


def transpose_weights(gm: fx.GraphModule) -> fx.GraphModule:
    for p in find_projections(gm):
        if p.transposed and p.owns_weight and (matrix := p.matrix) is not None:
            with before(gm, p.node) as emit:
                copy = emit.constant("transposed_weight", matrix.contiguous())
            p.weight.replace_all_uses_with(copy)
    return graphs.finish(gm)
