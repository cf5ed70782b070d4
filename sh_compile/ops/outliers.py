"""Channels of a key that are too large to be quantized with the others.

Qwen2's key biases make a few channels hundreds of times as large as the rest, and RoPE turns them
slowly, so that no constant can be taken off. They are set apart first, and stored as floats:

    key = decode(packed) + outliers @ basis

``basis`` [H, n, D] has their directions in the rotated space. Vectors are [..., H, rows, D].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import quantize


def basis_of(channels: Sequence[Sequence[int]], width: int) -> Tensor:
    """Make the basis of each head's outlier channels. A head with fewer than another gets zeros."""
    directions = torch.cat([quantize.rotation(width), torch.zeros(1, width)])
    most = max(map(len, channels))
    filled_up = [list(of_head) + [width] * (most - len(of_head)) for of_head in channels]
    return directions[torch.tensor(filled_up)]


def without(keys: Tensor, basis: Tensor) -> Tensor:
    """Remove the outliers' directions from keys, which leaves what is to be quantized."""
    return keys - keys @ basis.mT @ basis


def missing(keys: Tensor, packed: Tensor, scales: Tensor, basis: Tensor, bits: int) -> Tensor:
    """Compute the outliers: what the dequantized keys lack of ``keys`` along the ``basis``.

    So they also cancel the quantization error in these directions, in which queries are large.
    """
    return (keys - quantize.decode(packed, scales, bits, keys.dtype)) @ basis.mT


def rest_by_token(keys: Tensor, basis: Tensor) -> Tensor:
    """Remove the outliers' directions from a step's new keys [N, H, D]."""
    return without(keys[:, :, None], basis)[:, :, 0]


def apart_by_token(
    keys: Tensor, packed: Tensor, scales: Tensor, basis: Tensor, bits: int
) -> tuple[Tensor, Tensor]:
    """Return the outliers [N, H, n] of a step's new keys [N, H, D], and the keys without them."""
    outliers = missing(keys[:, :, None], packed[:, :, None], scales[:, :, None], basis, bits)
    return outliers[:, :, 0], keys - (outliers @ basis)[:, :, 0]
