"""What an eviction does to a head's vectors, apart from finding neighbours (``nearest.py``).

A tensor is [H, S, W] for H heads of S slots. A back end may replace each function by a kernel,
through ``__torch_function__``.
"""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from . import quantize


@wrap_torch_function(lambda *operands: operands)
def decode_slots(packed: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    return quantize.decode(packed, scales, bits, dtype)


@wrap_torch_function(lambda *operands: operands)
def encode_slots(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    return quantize.encode(vectors, bits)


@wrap_torch_function(lambda *operands: operands)
def take_slots(x: Tensor, slots: Tensor) -> Tensor:
    """Gather the vectors of ``slots`` [H, n]."""
    heads, size, _ = x.shape
    flat = slots + size * torch.arange(heads, device=x.device)[:, None]
    return torch.embedding(x.flatten(0, 1), flat)


@wrap_torch_function(lambda *operands: operands)
def sum_by_target(x: Tensor, targets: Tensor) -> Tensor:
    """Give each of the vectors [H, n, W] the sum of all that have its target [H, n]."""
    return (targets[:, :, None] == targets[:, None, :]).type_as(x) @ x
