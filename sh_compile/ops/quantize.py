"""How a key or value is stored in 8 or 4 bits.

A vector is rotated by a Hadamard matrix, which spreads outlying channels over all of them, and
then rounded to evenly spaced levels around zero with one float16 scale. The rotation is
orthogonal, so dot products, distances and means can all be taken on the rotated vectors.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .products import by_group

SCALE_DTYPE = torch.float16


def rotation(width: int) -> Tensor:
    """An orthogonal, symmetric [width, width] matrix, which is therefore its own inverse."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while width % (2 * len(matrix)) == 0:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return torch.kron(matrix / len(matrix) ** 0.5, torch.eye(width // len(matrix)))


def rotate(vectors: Tensor, matrix: Tensor) -> Tensor:
    return vectors.to(matrix.dtype) @ matrix


def packed_width(width: int, bits: int) -> int:
    return width * bits // 8


def encode(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """[..., width] -> uint8 codes [..., packed width] and scales [..., 1]."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    top = 2**bits - 1
    reach = vectors.abs().amax(-1, keepdim=True)
    if bits == 4:  # with 16 levels, clipping the tail of a bell curve costs less than covering it
        reach = torch.minimum(reach, 2.5 * vectors.square().mean(-1, keepdim=True).sqrt())
    step = (reach / (top / 2)).clamp_min(1e-7)
    codes = (vectors / step + top / 2).round().clamp(0, top)
    # Choose the scale that leaves the vector's own direction unbiased, so that merging a slot
    # again and again neither shrinks nor stretches it.
    overlap = (vectors * (codes - top / 2)).sum(-1, keepdim=True)
    scale = vectors.square().sum(-1, keepdim=True) / overlap.clamp_min(1e-20)
    if bits == 4:
        half = codes.shape[-1] // 2
        codes = codes[..., :half] + 16 * codes[..., half:]
    return codes.to(torch.uint8), scale.clamp_max(torch.finfo(SCALE_DTYPE).max).to(SCALE_DTYPE)


def decode(codes: Tensor, scale: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The inverse of ``encode``, up to rounding."""
    levels = codes.to(dtype)
    if bits == 4:
        high = _high_nibble(levels)
        levels = torch.cat([levels - 16 * high, high], -1)
    return (levels - (2**bits - 1) / 2) * scale.to(dtype)


def dot(queries: Tensor, codes: Tensor, scale: Tensor, bits: int) -> Tensor:
    """``by_group(queries, decode(codes, scale).mT)``, with less work on the large operand."""
    levels = codes.to(queries.dtype)
    if bits == 4:  # a byte is low + 16 * high, so the low nibbles need never be extracted
        low, high = queries.chunk(2, -1)
        raw = by_group(low, levels.mT) + by_group(high - 16 * low, _high_nibble(levels).mT)
    else:
        raw = by_group(queries, levels.mT)
    offset = (2**bits - 1) / 2 * queries.sum(-1, keepdim=True)
    return (raw - offset) * scale.to(raw.dtype).mT[:, :, None]


def mix(weights: Tensor, codes: Tensor, scale: Tensor, bits: int) -> Tensor:
    """``by_group(weights, decode(codes, scale))``, in the same way."""
    weights = weights * scale.to(weights.dtype).mT[:, :, None]
    levels = codes.to(weights.dtype)
    raw = by_group(weights, levels)
    if bits == 4:
        high = by_group(weights, _high_nibble(levels))
        raw = torch.cat([raw - 16 * high, high], -1)
    return raw - (2**bits - 1) / 2 * weights.sum(-1, keepdim=True)


def _high_nibble(levels: Tensor) -> Tensor:
    return (levels * (1 / 16)).floor()
