"""Attention's two matmuls in plain ATen: on a whole run of cache slots, or on a few at a time.

Scores are computed in float32, and ATen's matmul wants both operands in one type. Converting all of
a layer's keys at once would take up to four times their own memory, which a GPU that is full of
caches does not have. The piecewise forms are custom operators, so that Inductor cannot join the
pieces again. ``attention.py`` explains the letters for sizes.
"""

import torch
from torch import Tensor

from . import as_node, quantize
from .matmul import by_group


def dot_keys(queries: Tensor, keys: Tensor, scales: Tensor | None, bits: int | None) -> Tensor:
    """Multiply ``queries`` [B, H, G, T, D] by one run of stored keys: [B, H, G, T, S]."""
    if bits is None or scales is None:
        return by_group(queries, keys.to(queries.dtype).mT)
    return quantize.dot(queries, keys, scales, bits)


def mix_values(weights: Tensor, values: Tensor, scales: Tensor | None, bits: int | None) -> Tensor:
    """Sum one run of stored values by ``weights`` [B, H, G, T, S]: [B, H, G, T, Dv]."""
    if bits is None or scales is None:
        return by_group(weights.to(values.dtype), values).to(weights.dtype)
    return quantize.mix(weights, values, scales, bits)


def _dot_keys_piecewise(
    queries: Tensor, keys: Tensor, scales: Tensor | None, bits: int | None
) -> Tensor:
    if keys.dtype == queries.dtype:  # nothing is converted, so nothing is copied
        return dot_keys(queries, keys, scales, bits)
    scores = queries.new_empty(*queries.shape[:4], keys.shape[2])
    for piece in _pieces(keys, queries.dtype):
        own_scales = None if scales is None else scales[:, :, piece]
        scores[..., piece] = dot_keys(queries, keys[:, :, piece], own_scales, bits)
    return scores


def _mix_values_piecewise(
    weights: Tensor, values: Tensor, scales: Tensor | None, bits: int | None
) -> Tensor:
    if scales is None:  # unquantized values are multiplied in their own type, without a copy
        return mix_values(weights, values, scales, bits)
    first, *others = _pieces(values, weights.dtype)
    output = mix_values(weights[..., first], values[:, :, first], scales[:, :, first], bits)
    for piece in others:
        output += mix_values(weights[..., piece], values[:, :, piece], scales[:, :, piece], bits)
    return output


def _pieces(stored: Tensor, dtype: torch.dtype) -> list[slice]:
    """Slice the slots so that a piece in ``dtype`` takes at most half the bytes of ``stored``."""
    slots = stored.shape[2]
    size = max(slots * stored.itemsize // (2 * dtype.itemsize), 1)
    return [slice(start, start + size) for start in range(0, slots, size)]


def _scores_like(queries: Tensor, keys: Tensor, scales: Tensor | None, bits: int | None) -> Tensor:
    return queries.new_empty(*queries.shape[:4], keys.shape[2])


def _output_like(
    weights: Tensor, values: Tensor, scales: Tensor | None, bits: int | None
) -> Tensor:
    return weights.new_empty(*weights.shape[:4], values.shape[3] * (2 if bits == 4 else 1))


DOT_KEYS_PIECEWISE = as_node("dot_keys_piecewise", _dot_keys_piecewise, _scores_like)
MIX_VALUES_PIECEWISE = as_node("mix_values_piecewise", _mix_values_piecewise, _output_like)
