"""Residuals: the quantization errors of a 4-bit cache's newest keys.

Most of the harm of quantizing comes through a query's last few keys, which it must tell apart
finely. So their errors are kept for a while, and added back to the scores. Each query gets those of
its own newest ``RECENT`` keys, however the tokens are split into steps (runs of the graph).
``attention.py`` explains the letters for sizes.
"""

import torch
from torch import Tensor

from ..layout import RECENT
from . import quantize
from .matmul import by_group
from .slots import as_slots


def extend_residuals(
    kept: Tensor, keys: Tensor, packed: Tensor, scales: Tensor, real: Tensor
) -> Tensor:
    """Append the errors of a step's ``keys`` [N, H, D] to those ``kept``, [B, H, RECENT, D]."""
    errors = keys - quantize.decode(packed, scales, bits=4, dtype=keys.dtype)
    return torch.cat([kept, as_slots(errors.to(kept.dtype), real)], 2)


def newest_residuals(residuals: Tensor, count: Tensor) -> Tensor:
    """Pick the residuals [B, H, RECENT, D] to keep after ``count`` [B] real tokens of a step."""
    index = count[:, None] + torch.arange(RECENT, device=count.device)
    _, heads, _, width = residuals.shape
    return residuals.gather(2, index[:, None, :, None].expand(-1, heads, -1, width))


def corrections(queries: Tensor, first: Tensor, residuals: Tensor, key_positions: Tensor) -> Tensor:
    """Compute what to add to the scores [B, H, G, T, S] of a step at position ``first`` [B, 1]."""
    columns = torch.arange(residuals.shape[2], device=queries.device)
    recent = columns > torch.arange(queries.shape[3], device=queries.device)[:, None]
    dots = by_group(queries, residuals.to(queries.dtype).mT) * recent
    # Column 0 is recent for no query, so it serves for all older keys.
    index = (key_positions - (first[:, None] - RECENT)).clamp(0, residuals.shape[2] - 1)
    return dots.gather(4, index[:, :, None, None].expand(*queries.shape[:4], -1))
