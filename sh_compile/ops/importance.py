"""The importance-tracking node."""

from __future__ import annotations

import torch
from torch import Tensor


def tally_votes(tally: Tensor, votes: Tensor, weights: Tensor, fade: Tensor | None) -> Tensor:
    """The body of ``track_importance``, in plain ATen. Both back ends lower the node to it."""
    rows, heads, group, tokens, slots = votes.shape
    # One matmul takes both the mean over the group and the weighted sum over the queries.
    spread = (weights / group)[:, None, :, None, :].expand(-1, -1, -1, group, -1)
    spread = spread.reshape(rows, 1, weights.shape[1], group * tokens)
    cast = (spread @ votes.reshape(rows, heads, group * tokens, slots)).mT
    return (tally if fade is None else tally * fade) + cast


@torch.library.custom_op("sh_compile::track_importance", mutates_args=())
def track_importance(tally: Tensor, votes: Tensor, weights: Tensor, fade: Tensor | None) -> Tensor:
    """Add a step's votes to each slot's counters: ``fade * tally + sum of weights * votes``.

    ``tally`` is [B, H, S, C], ``votes`` [B, H, G, T, S], ``weights`` [B, C, T] and ``fade``
    [B, 1, 1, 1]. Being linear, the sum is the same however the queries are split into steps.
    """
    return tally_votes(tally, votes, weights, fade).contiguous()


@track_importance.register_fake
def _(tally: Tensor, votes: Tensor, weights: Tensor, fade: Tensor | None) -> Tensor:
    return tally.new_empty(tally.shape)


TRACK_IMPORTANCE = torch.ops.sh_compile.track_importance.default
