"""How a weight is stored in 8 or 4 bits, and the nodes that read it.

Each ``BLOCK`` neighbouring inputs of an output share a scale: weight = (integer - offset) * scale.
A *panel* is ``PANEL`` neighbouring outputs. The integers are packed in the order that a CPU's
8-bit dot-product instructions read, four inputs of each of a panel's outputs in turn:

    packed  uint8 [panels, blocks, bits, PANEL, 4]   4 bits: a block's second half in high nibbles
    scales  int16 [panels, blocks, PANEL]            bfloat16's bits, safe from changes of type

Inputs and outputs are padded with zeros to whole blocks and panels. The weights of a mixture of
experts have one more dimension in front.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import as_node
from .experts import by_expert

BLOCK = PANEL = 32
# By bits: a block's largest weight divided by its scale. Of several, the least error decides.
REACHES = {8: (127.0,), 4: (7.0, 7.4, 7.8, 8.2, 8.6)}
AT_A_TIME = 2**19  # weights converted at once on a CPU, so that they stay in its cache
AT_A_TIME_ON_A_GPU = 2**23  # enough to be worth a few launches, and far less than a large matrix


class QuantizedWeight(NamedTuple):
    packed: Tensor
    scales: Tensor


def quantize_matrix(weight: Tensor, bits: int) -> QuantizedWeight:
    """Quantize a weight [outputs, inputs], a few panels at a time."""
    some_rows = weight.split(PANEL * _panels_at_a_time(weight))
    parts = [_quantize_panels(rows.float(), bits) for rows in some_rows]
    return QuantizedWeight(
        packed=torch.cat([part.packed for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
    )


def _panels_at_a_time(x: Tensor) -> int:
    """Return how many panels to convert at once. ``x`` is [..., inputs]: a weight or its input."""
    weights = AT_A_TIME if x.is_cpu else AT_A_TIME_ON_A_GPU
    return max(weights // PANEL // x.shape[-1], 1)


def _quantize_panels(weight: Tensor, bits: int) -> QuantizedWeight:
    filled = nn.functional.pad(weight, (0, -weight.shape[1] % BLOCK, 0, -len(weight) % PANEL))
    blocks = filled.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, PANEL))
    offset = 2 ** (bits - 1)
    low = blocks.amin(-1, keepdim=True)
    high = blocks.amax(-1, keepdim=True)
    # 4 bits have one more level below zero than above, and the largest weight gets that side.
    largest = torch.where(high > -low, -high if bits == 4 else high, -low)

    def levels_for(scales: Tensor) -> Tensor:
        levels = (blocks / torch.where(scales == 0, 1, scales)).round_()
        return levels.clamp_(-8 if bits == 4 else -127, offset - 1)

    tried = [(largest / reach).bfloat16().float() for reach in REACHES[bits]]
    scales = tried[0]
    if len(tried) > 1:
        errors = [(levels_for(s) * s - blocks).square().sum(-1, keepdim=True) for s in tried]
        scales = torch.cat(tried, -1).gather(-1, torch.cat(errors, -1).argmin(-1, keepdim=True))
    packed = (levels_for(scales) + offset).to(torch.uint8)
    if bits == 4:
        packed = packed[..., : BLOCK // 2] + 16 * packed[..., BLOCK // 2 :]
    packed = packed.unflatten(-1, (bits, 4)).permute(0, 2, 3, 1, 4)
    return QuantizedWeight(
        packed.contiguous(), scales[..., 0].mT.contiguous().bfloat16().view(torch.int16)
    )


def bits_of(packed: Tensor) -> int:
    return packed.shape[-3]


def by_output(packed: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Unpack to int8 levels [outputs, blocks, BLOCK] and float32 scales [outputs, blocks].

    The outputs and inputs keep their padding.
    """
    # Moving four bytes at a time is faster than moving single ones.
    fours = packed.view(torch.int32).permute(0, 3, 1, 2, 4).flatten(0, 1)
    return _levels(fours.contiguous().view(torch.uint8)), _scales(scales.mT.flatten(0, 1))


def _levels(packed: Tensor) -> Tensor:
    """Unpack a block [..., bits, 4] to its signed levels [..., BLOCK]."""
    bits = packed.shape[-2]
    packed = packed.flatten(-2)
    packed = torch.cat([packed & 15, packed >> 4], -1) if bits == 4 else packed
    return (packed - 2 ** (bits - 1)).view(torch.int8)


def _scales(stored: Tensor) -> Tensor:
    return stored.view(torch.bfloat16).float()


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
    return _dequantize(
        _levels(packed[panel, :, :, output]), _scales(scales[panel, :, output]), width, dtype
    )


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
