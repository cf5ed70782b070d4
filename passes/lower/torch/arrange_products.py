"""Compute each projection in the arrangement that suits the machine and the number of rows.

linear(x, W, b)     ->     linear_in_slabs(x, W, b, slabs), for example
"""

from torch import fx

from sh_compile.ops.products import Arrangement
from ...analysis.projections import find_projections
from ...ir import graphs
from ...ir.nodes import arguments


def arrange_products(gm: fx.GraphModule, arrangement: Arrangement) -> fx.GraphModule:
    for p in find_projections(gm):
        if p.matrix is not None:
            operands = arguments(p.node).values()  # anew: the input may have been replaced
            graphs.substitute(p.node, arrangement.function, *operands, *arrangement.settings)
    gm.recompile()
    return gm
