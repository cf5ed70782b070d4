"""The importance-tracking node."""

import torch
from torch import Tensor

from . import as_node


def weigh_queries(real: Tensor, decay: float, readers: int, dtype: torch.dtype) -> Tensor:
    """[B, 1, T]: what is left of each query's vote at the end of the step."""
    ones = real.to(dtype)
    return (ones * decay ** (ones.sum(1, keepdim=True) - ones.cumsum(1)) / readers)[:, None, :]


def fading(real: Tensor, decay: float, dtype: torch.dtype) -> Tensor:
    """[B, 1, 1, 1]: and of the votes from before the step."""
    return (decay ** real.to(dtype).sum(1, keepdim=True))[:, :, None, None]


def tally_votes(tally: Tensor, votes: Tensor, weights: Tensor, fade: Tensor | None) -> Tensor:
    """Add a step's votes to each slot's counters: ``fade * tally + sum of weights * votes``.

    ``tally`` is [B, H, S, C], ``votes`` [B, H, G, T, S], ``weights`` [B, C, T] and ``fade``
    [B, 1, 1, 1]. Being linear, the sum is the same however the queries are split into steps.
    """
    rows, heads, group, tokens, slots = votes.shape
    # One matmul takes both the mean over the group and the weighted sum over the queries.
    spread = (weights / group)[:, None, :, None, :].expand(-1, -1, -1, group, -1)
    spread = spread.reshape(rows, 1, weights.shape[1], group * tokens)
    cast = (spread @ votes.reshape(rows, heads, group * tokens, slots)).mT
    return (tally if fade is None else tally * fade) + cast


TRACK_IMPORTANCE = as_node("track_importance", tally_votes)
