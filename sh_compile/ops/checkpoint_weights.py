"""Weights that came quantized in a checkpoint, and how they go into our blocks with no rounding.

A checkpoint's *group* is a run of an output's inputs that share a scale. Where a group is a whole
number of our blocks, each of those takes its scale, and the integers stay as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import as_node
from .quantized_weights import BLOCK, SCALE_TYPES, QuantizedWeight, in_blocks, in_parts, pack

WORD_BITS = 32
# The levels that a block's largest weight may have, the likeliest first. GGUF's Q4_0 sends it to
# -8 or, after a search, nearby, and its Q8_0 to 127.
LARGEST_LEVELS = {4: (-8, 7, 6, 5, 4, 3, 2, 1), 8: (127, -8, 7, 6, 5, 4, 3, 2, 1)}


class Blocks(NamedTuple):
    """A matrix as integers and scales, not yet packed."""

    levels: Tensor  # int8 [outputs, blocks, BLOCK]
    scales: Tensor  # float32 [outputs, blocks]
    bits: int


def blocks_of_groups(integers: Tensor, scales: Tensor, bits: int, inputs: int) -> Blocks:
    """Read a matrix whose ``scales`` are [outputs or 1, groups].

    ``integers`` are int8 [outputs, inputs], or else int32 words. A word holds the levels of several
    neighbouring inputs, from its low end, each plus 2 ** (bits - 1).
    """
    if integers.dtype == torch.int32:
        shifts = torch.arange(0, WORD_BITS, bits, dtype=torch.int32, device=integers.device)
        fields = (integers[..., None] >> shifts).bitwise_and_(2**bits - 1)
        integers = fields.sub_(2 ** (bits - 1)).to(torch.int8).flatten(1)[:, :inputs]
    levels = in_blocks(integers)
    by_block = scales.float().repeat_interleave(levels.shape[1] // scales.shape[1], 1)
    return Blocks(levels, by_block.expand(len(levels), -1), bits)


def dequantize_groups(
    integers: Tensor, scales: Tensor, bits: int, inputs: int, dtype: torch.dtype
) -> Tensor:
    """Return the weight [outputs, inputs] that ``blocks_of_groups`` reads."""
    levels, by_block, _ = blocks_of_groups(integers, scales, bits, inputs)
    return (levels * by_block[..., None]).flatten(1)[:, :inputs].to(dtype)


def _weight_like(
    integers: Tensor, scales: Tensor, bits: int, inputs: int, dtype: torch.dtype
) -> Tensor:
    return integers.new_empty(integers.shape[0], inputs, dtype=dtype)


DEQUANTIZE_GROUPS = as_node("dequantize_groups", dequantize_groups, _weight_like)


def recover_blocks(weight: Tensor, bits: int) -> Blocks | None:
    """Find integers and float16 scales whose products are exactly a matrix [outputs, inputs].

    A GGUF checkpoint's matrices are such products when transformers has loaded them in float32.
    """
    if _recover_rows(weight[:1], bits) is None:  # which is all the time that other matrices take
        return None
    parts = []
    for rows in in_parts(weight):
        if (part := _recover_rows(rows, bits)) is None:
            return None
        parts.append(part)
    return join_blocks(parts)


def _recover_rows(rows: Tensor, bits: int) -> Blocks | None:
    blocks = in_blocks(rows.float()).reshape(-1, BLOCK)
    levels = torch.zeros_like(blocks, dtype=torch.int8)
    scales = torch.zeros_like(blocks[:, 0])
    offset = 2 ** (bits - 1)
    left = torch.arange(len(blocks), device=rows.device)  # the blocks that have no scale yet
    for level in LARGEST_LEVELS[bits]:
        some = blocks[left]
        largest = some.gather(1, some.abs().argmax(1, keepdim=True))
        scale = (largest / level).half().float()
        tried = (some / torch.where(scale == 0, 1, scale)).round_().clamp_(-offset, offset - 1)
        is_exact = (tried * scale == some).all(1)
        levels[left[is_exact]] = tried[is_exact].to(torch.int8)
        scales[left[is_exact]] = scale[is_exact, 0]
        left = left[~is_exact]
        if not len(left):
            return Blocks(levels.view(len(rows), -1, BLOCK), scales.view(len(rows), -1), bits)
    return None


def join_blocks(parts: Sequence[Blocks]) -> Blocks:
    """Put matrices with the same inputs one below the other."""
    return Blocks(
        levels=torch.cat([part.levels for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        bits=max(part.bits for part in parts),
    )


def narrow_type(scales: Tensor) -> torch.dtype | None:
    """Return a type of 16 bits that holds all these scales exactly, if there is one."""
    fitting = (dtype for dtype in SCALE_TYPES if torch.equal(scales.to(dtype).to(scales), scales))
    return next(fitting, None)


def pack_exactly(matrices: Sequence[Blocks]) -> list[QuantizedWeight] | None:
    """Pack a layer's matrices in one format, or return None if a scale would have to be rounded."""
    dtype = narrow_type(torch.cat([matrix.scales for matrix in matrices]))
    if dtype is None:
        return None
    return [pack(levels, scales.to(dtype), bits) for levels, scales, bits in matrices]
