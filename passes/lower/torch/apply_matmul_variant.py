"""Compute a block's projections in the matmul variant that suits the machine and the batch.

linear(x, W, b)     ->     linear_in_slabs(x, W, b, slabs), for example

A *block* is a piece of the graph that is compiled once for all layers: see ``split_blocks.py``.
"""

from dataclasses import replace

from torch import fx

from sh_compile.ops.matmul import MatmulVariant
from ...analysis.blocks import stored_projections
from ...ir import graphs
from ...ir.meta import Block
from ...ir.nodes import arguments


def apply_matmul_variant(
    gm: fx.GraphModule, block: Block, variant: MatmulVariant
) -> fx.GraphModule:
    """Rewrite ``gm``, a copy of the block's graph, to multiply by its weights in this variant."""
    for p, _ in list(stored_projections(replace(block, graph=gm))):
        operands = arguments(p.node).values()  # anew: the input may have been replaced
        graphs.substitute(p.node, variant.function, *operands, *variant.settings)
    gm.recompile()
    return gm
