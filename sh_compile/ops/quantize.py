"""How a key or value is stored in 8 or 4 bits.

A vector is rotated by a Hadamard matrix, which spreads outlying channels over all of them, and
then quantized to evenly spaced levels around zero with one float16 scale. The rotation is
orthogonal, so dot products, distances and means can all be taken on the rotated vectors.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..layout import SCALE_DTYPE
from . import as_node
from .matmul import by_group


def rotation(width: int) -> Tensor:
    """Make an orthogonal, symmetric [width, width] matrix, which is therefore its own inverse."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while width % (2 * len(matrix)) == 0:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return torch.kron(matrix / len(matrix) ** 0.5, torch.eye(width // len(matrix)))


def rotate(vectors: Tensor, matrix: Tensor) -> Tensor:
    return vectors.to(matrix.dtype) @ matrix


def rotate_vectors(vectors: Tensor) -> Tensor:
    """Rotate vectors outside a graph, which would hold the matrix as a constant."""
    dtype = torch.promote_types(vectors.dtype, torch.float32)
    return rotate(vectors, _kept_rotation(vectors.shape[-1], dtype, vectors.device))


@functools.cache
def _kept_rotation(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return rotation(width).to(device, dtype)


def encode(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Quantize [..., width] to packed integers [..., packed width] and scales [..., 1]."""
    packed, scale = quantize_vectors(vectors, bits)
    return packed, as_stored(scale)


def as_stored(scale: Tensor) -> Tensor:
    """Convert scales to the type that a cache holds them in, without overflowing it."""
    stored = getattr(torch, SCALE_DTYPE)
    return scale.clamp_max(torch.finfo(stored).max).to(stored)


def quantize_vectors(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Quantize vectors to packed integers, and scales that are still in full precision."""
    vectors = vectors.to(torch.promote_types(vectors.dtype, torch.float32))
    top = 2**bits - 1
    reach = vectors.abs().amax(-1, keepdim=True)
    if bits == 4:  # with 16 levels, clipping the tail of a bell curve costs less than covering it
        reach = torch.minimum(reach, 2.5 * vectors.square().mean(-1, keepdim=True).sqrt())
    step = (reach / (top / 2)).clamp_min(1e-7)
    packed = (vectors / step + top / 2).round().clamp(0, top)
    # Choose the scale that leaves the vector's own direction unbiased, so that merging a slot
    # again and again neither shrinks nor stretches it.
    overlap = (vectors * (packed - top / 2)).sum(-1, keepdim=True)
    scale = vectors.square().sum(-1, keepdim=True) / overlap.clamp_min(1e-20)
    if bits == 4:
        half = packed.shape[-1] // 2
        packed = packed[..., :half] + 16 * packed[..., half:]
    return packed.to(torch.uint8), scale


def encode_together(
    parts: Sequence[Tensor], bits: int, encode: Callable[..., tuple[Tensor, Tensor]] = encode
) -> tuple[Tensor, ...]:
    """Quantize several [N, H, width] in one go. Return all packed integers, then all scales."""
    packed, scales = encode(torch.cat(list(parts), 1), bits)
    return *packed.chunk(len(parts), 1), *scales.chunk(len(parts), 1)


def decode(packed: Tensor, scale: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """Dequantize packed integers to the vectors that they stand for."""
    levels = packed.to(dtype)
    if bits == 4:
        sixteenths, high = _nibbles(levels)
        levels = torch.cat([16 * (sixteenths - high), high], -1)
    return (levels - (2**bits - 1) / 2) * scale.to(dtype)


def dot(queries: Tensor, packed: Tensor, scale: Tensor, bits: int) -> Tensor:
    """Compute ``by_group(queries, decode(packed, scale).mT)`` with less work on the keys."""
    if bits == 4:
        sixteenths, high = _nibbles(_levels(packed, queries.dtype))
        # Scale the queries before the split, or ONNX Runtime moves the 16 into a slower matmul.
        first, second = (16 * queries).chunk(2, -1)
        raw = by_group(first, sixteenths.mT) + by_group(second / 16 - first, high.mT)
    else:
        raw = by_group(queries, _levels(packed, queries.dtype).mT)
    offset = (2**bits - 1) / 2 * queries.sum(-1, keepdim=True)
    return (raw - offset) * scale.to(raw.dtype).mT[:, :, None]


def mix(weights: Tensor, packed: Tensor, scale: Tensor, bits: int) -> Tensor:
    """Compute ``by_group(weights, decode(packed, scale))`` with less work on the values."""
    weights = weights * scale.to(weights.dtype).mT[:, :, None]
    levels = _levels(packed, weights.dtype)
    if bits == 4:
        sixteenths, high = (by_group(weights, x) for x in _nibbles(levels))
        raw = torch.cat([16 * (sixteenths - high), high], -1)
    else:
        raw = by_group(weights, levels)
    return raw - (2**bits - 1) / 2 * weights.sum(-1, keepdim=True)


def _levels(packed: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast packed integers, by ATen on a CPU, where Inductor's cast is several times slower."""
    by_aten = packed.is_cpu and torch.compiler.is_compiling()
    return CAST_BY_ATEN(packed, dtype) if by_aten else packed.to(dtype)


def _cast(packed: Tensor, dtype: torch.dtype) -> Tensor:
    return packed.to(dtype)


CAST_BY_ATEN = as_node("cast_by_aten", _cast)


def _nibbles(levels: Tensor) -> tuple[Tensor, Tensor]:
    """Split bytes ``16 * high + low``, given as floats, into ``high + low / 16`` and ``high``.

    A matmul is linear, so its result for ``low`` follows from its results for these two.
    """
    sixteenths = levels * (1 / 16)
    return sixteenths, sixteenths.floor()
