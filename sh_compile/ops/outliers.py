"""Channels of a key that are too large to be rounded with the others.

Qwen2's key biases make a few channels hundreds of times as large as the rest, and RoPE turns them
slowly, so that no constant can be taken off. They are set apart before rounding, and stored whole:

    key = decode(codes) + outliers @ basis

``basis`` [H, n, D] has their directions in the rotated space. Vectors are [..., H, rows, D].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import quantize


def basis_of(channels: Sequence[Sequence[int]], width: int) -> Tensor:
    """A head that has fewer than another gets zeros."""
    directions = torch.cat([quantize.rotation(width), torch.zeros(1, width)])
    most = max(map(len, channels))
    return directions[torch.tensor([[*own, *[width] * (most - len(own))] for own in channels])]


def without(keys: Tensor, basis: Tensor) -> Tensor:
    """What is left to be rounded."""
    return keys - keys @ basis.mT @ basis


def missing(keys: Tensor, packed: Tensor, scales: Tensor, basis: Tensor, bits: int) -> Tensor:
    """The outliers. They also undo the rounding in their directions, where queries are large."""
    return (keys - quantize.decode(packed, scales, bits, keys.dtype)) @ basis.mT


def rest_by_token(keys: Tensor, basis: Tensor) -> Tensor:
    """``without``, for a step's keys [N, H, D]."""
    return without(keys[:, :, None], basis)[:, :, 0]


def apart_by_token(
    keys: Tensor, packed: Tensor, scales: Tensor, basis: Tensor, bits: int
) -> tuple[Tensor, Tensor]:
    """``missing`` for them, and the keys less that."""
    found = missing(keys[:, :, None], packed[:, :, None], scales[:, :, None], basis, bits)
    return found[:, :, 0], keys - (found @ basis)[:, :, 0]
