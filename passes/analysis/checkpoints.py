"""Find the weights that came quantized in a checkpoint, so that they are not rounded again.

They reach a graph in two forms. Those of compressed-tensors stay integers, behind a
``dequantize_groups`` node. Those of GGUF are floats, in which the integers can be found again.
"""

from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.checkpoint_weights import (
    DEQUANTIZE_GROUPS,
    Blocks,
    blocks_of_groups,
    join_blocks,
    pack_exactly,
    recover_blocks,
)
from sh_compile.ops.quantized_weights import QuantizedWeight
from ..ir import graphs
from ..ir.nodes import op
from .layers import count_weights, find_layers, matrix_of, value_of
from .projections import Projection, is_head

SAMPLED_ROWS = 4  # of each layer, to tell what a checkpoint is


def holds_integers(gm: fx.GraphModule) -> bool:
    """Return whether a graph reads a checkpoint's integers, which it must not do at each step."""
    return bool(graphs.find(gm, DEQUANTIZE_GROUPS))


def checkpoint_bits(gm: fx.GraphModule) -> int | None:
    """Return the bits in which most of a step graph's layers came, or None for floats."""
    counts: dict[int | None, int] = {4: 0, 8: 0, None: 0}
    for layer in find_layers(gm):
        if not is_head(layer):
            counts[_bits_of(layer)] += count_weights(layer)
    floats = counts.pop(None)
    if not holds_integers(gm) and sum(counts.values()) <= floats:
        return None
    return max(counts, key=counts.__getitem__)


def _bits_of(layer: Projection) -> int | None:
    if layer.weight.target is DEQUANTIZE_GROUPS:
        bits: Any = layer.weight.args[2]
        return bits
    matrix = matrix_of(layer)
    sample = (matrix[0] if matrix.ndim == 3 else matrix)[:SAMPLED_ROWS]
    if not sample.any():  # zeros fit any format, and show none
        return None
    return next((bits for bits in (4, 8) if recover_blocks(sample, bits) is not None), None)


def exact_weights(weight: Node, matrix: Tensor) -> list[QuantizedWeight] | None:
    """Pack a weight with no rounding, if it came quantized. The list has an entry for each expert.

    ``matrix`` is the value of ``weight``, as [outputs, inputs] or [experts, outputs, inputs].
    """
    if (blocks := _integers_behind(weight)) is not None:
        return pack_exactly([blocks])
    for bits in (4, 8):
        found = [recover_blocks(one, bits) for one in matrix.reshape(-1, *matrix.shape[-2:])]
        recovered = [blocks for blocks in found if blocks is not None]
        if len(recovered) == len(found):
            return pack_exactly(recovered)
    return None


def _integers_behind(weight: Node) -> Blocks | None:
    """Read a ``dequantize_groups`` node, or several that ``join_projections`` has joined."""
    args: Any = weight.args
    if weight.target is DEQUANTIZE_GROUPS:
        integers, scales, bits, inputs, _ = args
        return blocks_of_groups(value_of(integers), value_of(scales), bits, inputs)
    if op(weight) != "cat" or len(args) > 1 or weight.kwargs:
        return None
    found = list(map(_integers_behind, args[0]))
    parts = [part for part in found if part is not None]
    return join_blocks(parts) if len(parts) == len(found) else None
