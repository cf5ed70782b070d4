"""Distances among a head's cached keys, for the policies that merge them.

``keys`` is [H, S, D] for H heads of S slots, and ``norms`` [H, S] has their squared norms. A *gap*
is a squared distance, less the squared norm of the key that it is measured from. A back end may
replace ``nearest_key`` and ``gap_to_earlier`` by a kernel, through ``__torch_function__``.
"""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

FAR = 1e30  # the gap to a slot that must not be chosen


@wrap_torch_function(lambda *operands: operands)
def nearest_key(some: Tensor, keys: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    """Find, for each of ``some`` [H, n, D], the least gap and the first slot that has it."""
    return _gaps(some, keys, norms).min(-1)


@wrap_torch_function(lambda *operands: operands)
def gap_to_earlier(keys: Tensor, norms: Tensor, start: int, end: int, numbers: Tensor) -> Tensor:
    """Find the least gap [H, n] to an earlier key, for slots ``numbers`` in ``start:end``."""
    some = keys.index_select(1, numbers)
    before = torch.arange(start, end, device=keys.device) < numbers[:, None]
    within = _gaps(some, keys[:, start:end], norms[:, start:end]) + torch.where(before, 0.0, FAR)
    gap = within.amin(-1)
    return gap.minimum(_gaps(some, keys[:, :start], norms[:, :start]).amin(-1)) if start else gap


def least_gaps(some: Tensor, keys: Tensor, norms: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Find the least gap and its slot for each of ``some``, among those before ``ends`` [H, n]."""
    sees = torch.arange(keys.shape[1], device=keys.device) < ends[..., None]
    return torch.where(sees, _gaps(some, keys, norms), FAR).min(-1)


def _gaps(some: Tensor, keys: Tensor, norms: Tensor) -> Tensor:
    return torch.baddbmm(norms[:, None, :], -2 * some, keys.mT)
