"""How a weight is stored in 8 or 4 bits, and the nodes that read it.

Each ``BLOCK`` neighbouring inputs of an output share a scale: weight = (integer - offset) * scale.
A *panel* is ``PANEL`` neighbouring outputs. The integers are packed in the order that a CPU's
8-bit dot-product instructions read, four inputs of each of a panel's outputs in turn:

    packed  uint8 [panels, blocks, bits, PANEL, 4]   4 bits: a block's second half in high nibbles
    scales  int16 [panels, blocks, PANEL]            bfloat16's bits, safe from changes of type

Scales that came in a checkpoint as float16 stay so, and their bits are stored as uint16.
Inputs and outputs are padded with zeros to whole blocks and panels. The weights of a mixture of
experts have one more dimension in front.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import as_node
from .experts import by_expert

BLOCK = PANEL = 32
INT8_MAX = 127
SCALE_TYPES = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}  # and how each is stored
# At 4 bits, the levels to which a block's largest weight is tried to be sent. There is one more
# level below zero than above, and past -8 the largest is clipped, for the sake of the others.
REACHES = (-7.0, -7.5, -8.0, -8.5, -9.0, 7.2)
AT_A_TIME = 2**19  # weights converted at once on a CPU, so that they stay in its cache
AT_A_TIME_ON_A_GPU = 2**23  # enough to be worth a few launches, and far less than a large matrix


class QuantizedWeight(NamedTuple):
    packed: Tensor
    scales: Tensor


def quantize_matrix(
    weight: Tensor, bits: int, factors: Tensor | None = None, importance: Tensor | None = None
) -> QuantizedWeight:
    """Quantize a weight [outputs, inputs], a few panels at a time, alike on every machine.

    Args:
        factors: [inputs], by which each column is divided first.
        importance: [inputs], how much a squared error in each column counts. Only 4 bits use it.
    """
    inputs = weight.shape[1]
    importance = torch.ones(inputs) if importance is None else importance
    importance = in_blocks(importance.to(weight.device, torch.float32))
    parts = []
    for rows in in_parts(weight):
        rows = rows.float() if factors is None else rows.float() / factors.to(rows.device)
        blocks = in_blocks(rows)
        scales = _search_scales(blocks, importance) if bits == 4 else _covering_scales(blocks)
        levels = (blocks / torch.where(scales == 0, 1, scales)[..., None]).round_()
        levels = levels.clamp_(-8, 7) if bits == 4 else levels.clamp_(-INT8_MAX, INT8_MAX)
        parts.append(pack(levels, scales.bfloat16(), bits))
    return QuantizedWeight(*map(torch.cat, zip(*parts, strict=True)))


def in_parts(weight: Tensor) -> Sequence[Tensor]:
    """Split a matrix [outputs, inputs] into as many whole panels as are best converted at once."""
    return weight.split(PANEL * _panels_at_a_time(weight))


def _panels_at_a_time(x: Tensor) -> int:
    """Return how many panels to convert at once. ``x`` is [..., inputs]: a weight or its input."""
    weights = AT_A_TIME if x.is_cpu else AT_A_TIME_ON_A_GPU
    return max(weights // PANEL // x.shape[-1], 1)


def in_blocks(x: Tensor) -> Tensor:
    """Pad [..., inputs] with zeros, and split it into [..., blocks, BLOCK]."""
    return nn.functional.pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))


def _covering_scales(blocks: Tensor) -> Tensor:
    """Return the scales [outputs, blocks] at which each block's largest weight fills 8 bits."""
    return (blocks.abs().amax(-1) / INT8_MAX).bfloat16().float()


def _search_scales(blocks: Tensor, importance: Tensor) -> Tensor:
    """Return the scales [outputs, blocks] with the least weighted error at 4 bits.

    Each of ``REACHES`` gives a block its levels, and least squares then the best scale for them.
    """
    weights = blocks.permute(2, 0, 1).contiguous()  # [BLOCK, outputs, blocks]
    importance = importance.T[:, None].contiguous()
    low = weights.amin(0)
    high = weights.amax(0)
    largest = torch.where(high > -low, high, low)
    weights = weights / torch.where(largest == 0, 1, largest)
    best = torch.zeros_like(largest)
    most_explained = torch.zeros_like(largest)
    for reach in REACHES:
        levels = (weights * reach).round_().clamp_(-8, 7)
        weighted = levels * importance
        covariance = _sum_in_order(weighted * weights)
        scales = covariance / _sum_in_order(weighted.mul_(levels))
        explained = scales * covariance  # the error is the weights' energy less this
        is_better = explained > most_explained
        best = torch.where(is_better, scales, best)
        most_explained = torch.where(is_better, explained, most_explained)
    return (best * largest).bfloat16().float()


def _sum_in_order(x: Tensor) -> Tensor:
    """Sum [BLOCK, ...] in place. Unlike ``sum``, it adds in the same order on every machine."""
    while len(x) > 1:
        first, second = x.chunk(2)
        x = first.add_(second)
    return x[0]


def pack(levels: Tensor, scales: Tensor, bits: int) -> QuantizedWeight:
    """Lay out signed levels [outputs, blocks, BLOCK] and their scales [outputs, blocks]."""
    missing = -len(levels) % PANEL
    levels = nn.functional.pad(levels.to(torch.int8), (0, 0, 0, 0, 0, missing)).contiguous()
    packed = levels.view(torch.uint8) + 2 ** (bits - 1)
    if bits == 4:
        packed = packed[..., : BLOCK // 2] + 16 * packed[..., BLOCK // 2 :]
    fours = packed.view(torch.int32).unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1)
    scales = nn.functional.pad(scales, (0, 0, 0, missing)).unflatten(0, (-1, PANEL)).mT
    return QuantizedWeight(
        packed=fours.contiguous()[..., None].view(torch.uint8),
        scales=scales.contiguous().view(SCALE_TYPES[scales.dtype]),
    )


def bits_of(packed: Tensor) -> int:
    return packed.shape[-3]


def by_output(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack to int8 levels [outputs, blocks, BLOCK] and float32 scales [outputs, blocks].

    The outputs and inputs keep their padding.
    """
    # Moving four bytes at a time is faster than moving single ones.
    fours = packed.view(torch.int32).permute(0, 3, 1, 2, 4).flatten(0, 1)
    return _levels(fours.contiguous().view(torch.uint8)), _in_16_bits(scales).mT.flatten(
        0, 1
    ).float()


def _levels(packed: Tensor) -> Tensor:
    """Unpack a block [..., bits, 4] to its signed levels [..., BLOCK]."""
    bits = packed.shape[-2]
    packed = packed.flatten(-2)
    packed = torch.cat([packed & 15, packed >> 4], -1) if bits == 4 else packed
    return (packed - 2 ** (bits - 1)).view(torch.int8)


def _in_16_bits(scales: Tensor) -> Tensor:
    return scales.view(torch.float16 if scales.dtype == torch.uint16 else torch.bfloat16)


def _dequantize(levels: Tensor, scales: Tensor, inputs: int, dtype: torch.dtype) -> Tensor:
    return (levels * scales[..., None]).flatten(-2)[..., :inputs].to(dtype)


def quantized_linear(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Multiply by a quantized weight in plain ATen, which dequantizes it as it goes.

    It takes a few panels at a time. On a CPU that is ten times as fast as all at once.
    """
    panels = _panels_at_a_time(x)
    parts = zip(packed.split(panels), scales.split(panels), strict=True)
    weights = (_dequantize(*by_output(*part), x.shape[-1], x.dtype) for part in parts)
    return torch.cat([nn.functional.linear(x, w) for w in weights], -1)[..., :outputs].contiguous()


def quantized_expert_linear(
    rows: Tensor, packed: Tensor, scales: Tensor, outputs: int, experts: Tensor
) -> Tensor:
    """Multiply each of ``rows`` [R, I] by the quantized weight of its one of ``experts`` [R]."""

    def matmul(x: Tensor, expert: int) -> Tensor:
        return quantized_linear(x, packed[expert], scales[expert], outputs)

    return by_expert(rows, experts, matmul, count=len(packed), outputs=outputs)


def quantized_embedding(
    ids: Tensor, packed: Tensor, scales: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    """Look up the rows ``ids`` of a quantized matrix, and dequantize only them."""
    panel = ids // PANEL
    output = ids % PANEL
    steps = _in_16_bits(scales)[panel, :, output].float()
    return _dequantize(_levels(packed[panel, :, :, output]), steps, width, dtype)


def linear_like(x: Tensor, packed: Tensor, scales: Tensor, outputs: int, *_: Tensor) -> Tensor:
    """Give the shape of a matmul with a quantized weight, for tracing."""
    return x.new_empty(*x.shape[:-1], outputs)


def _rows_like(
    ids: Tensor, packed: Tensor, scales: Tensor, width: int, dtype: torch.dtype
) -> Tensor:
    return ids.new_empty(*ids.shape, width, dtype=dtype)


# The graphs of models saved to disk call these operators by name, so the names must stay.
QUANTIZED_LINEAR = as_node("rounded_linear", quantized_linear, linear_like)
QUANTIZED_EXPERT_LINEAR = as_node("rounded_expert_linear", quantized_expert_linear, linear_like)
QUANTIZED_EMBEDDING = as_node("rounded_embedding", quantized_embedding, _rows_like)
