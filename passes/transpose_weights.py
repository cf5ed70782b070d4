"""Store weights as [outputs, inputs], for which the products are faster. This copies them.

addmm(b, x, W)     ->     linear(x, contiguous(W.T), b)
"""

from __future__ import annotations

from torch import fx

from . import graphs
from .graphs import arguments, aten, op


def transpose_weights(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, aten.addmm.default):
        bias, x, weight, beta, alpha = arguments(node).values()
        # A weight with other users would have to be kept as well.
        if beta == alpha == 1 and op(weight) == op(bias) == "get_attr" and len(weight.users) == 1:
            stored = graphs.attribute(gm, weight).detach()
            if graphs.attribute(gm, bias).shape == stored.shape[1:]:
                with graphs.before(gm, node) as emit:
                    copy = emit.constant("transposed_weight", stored.T.contiguous())
                    node.replace_all_uses_with(emit(aten.linear.default, x, copy, bias))
    return graphs.finish(gm)
