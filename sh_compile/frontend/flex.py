"""``flex_attention`` as the plain operations that define it, which the passes match as any others.

Its ``score_mod`` and ``mask_mod`` are written for single numbers. Given indices that broadcast,
they compute all entries at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex


@dataclass
class _Mask:
    """Stands in for a ``BlockMask``. Its blocks only save work, so ``mask_mod`` says it all."""

    mask_mod: Callable[..., Tensor]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: object = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Stand in for ``flex_attention``."""
    if not isinstance(block_mask, _Mask | None):
        raise ValueError("a stored block mask fits one length: call create_block_mask in forward")
    if return_aux is not None and return_aux.max_scores:
        raise ValueError("flex_attention's max_scores are not supported")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    # The indices of the row, the head, the query and the key, each along its own dimension.
    at = [
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate(scores.shape)
    ]
    scores = scores if score_mod is None else score_mod(scores, *at)
    if block_mask is not None:
        scores = torch.where(block_mask.mask_mod(*at), scores, -math.inf)
    output = scores.softmax(-1).to(value.dtype) @ value
    if return_aux is not None:
        return output, flex.AuxOutput(lse=scores.logsumexp(-1) if return_aux.lse else None)
    return (output, scores.logsumexp(-1)) if return_lse else output


def create_mask(mask_mod: Callable[..., Tensor], *args: Any, **kwargs: Any) -> _Mask:
    """Stand in for ``create_block_mask``."""
    return _Mask(mask_mod)
