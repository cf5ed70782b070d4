"""The importance-tracking node, by which queries vote for the cache slots that they attend to.

A *slot* is the place of one key and value in a head. Its *tally* is the decayed sum of its votes,
in C counters. ``real`` [B, T] is false for padding. ``attention.py`` explains the other letters.
"""

import torch
from torch import Tensor

from . import as_node


def weigh_queries(real: Tensor, decay: float, readers: int, dtype: torch.dtype) -> Tensor:
    """Compute what decay leaves of each query's vote at the end of the step: [B, 1, T].

    ``readers`` is the number of attention sites that share the slots, and so share a vote.
    """
    ones = real.to(dtype)
    return (ones * decay ** (ones.sum(1, keepdim=True) - ones.cumsum(1)) / readers)[:, None, :]


def fading(real: Tensor, decay: float, dtype: torch.dtype) -> Tensor:
    """Compute what decay leaves of the votes from before the step: [B, 1, 1, 1]."""
    return (decay ** real.to(dtype).sum(1, keepdim=True))[:, :, None, None]


def votes_below_uniform(probabilities: Tensor, query_positions: Tensor) -> Tensor:
    """Vote 1 for each slot that a group of query heads rates below 1/t, with t tokens seen.

    These are the votes of Scissorhands, [B, H, 1, T, S], for probabilities [B, H, G, T, S].
    """
    mean = probabilities.mean(2, keepdim=True)
    seen = (query_positions + 1)[:, None, None, :, None]
    return (mean * seen < 1).type_as(mean)


def only_written(votes: Tensor, key_positions: Tensor, query_positions: Tensor) -> Tensor:
    """Zero each query's votes for the slots whose token comes after it, or has yet to come."""
    is_written = key_positions[:, :, None, None, :] <= query_positions[:, None, None, :, None]
    return torch.where(is_written, votes, 0)


def tally_votes(tally: Tensor, votes: Tensor, weights: Tensor, fade: Tensor | None) -> Tensor:
    """Add a step's votes to each slot's counters: ``fade * tally + sum of weights * votes``.

    ``tally`` is [B, H, S, C], ``votes`` [B, H, G, T, S], ``weights`` [B, C, T] and ``fade``
    [B, 1, 1, 1]. Being linear, the sum is the same however the queries are split into steps.
    """
    rows, heads, group, tokens, slots = votes.shape
    # One matmul takes both the mean over the group and the weighted sum over the queries.
    spread = (weights / group)[:, None, :, None, :].expand(-1, -1, -1, group, -1)
    spread = spread.reshape(rows, 1, weights.shape[1], group * tokens)
    new_votes = (spread @ votes.reshape(rows, heads, group * tokens, slots)).mT
    return (tally if fade is None else tally * fade) + new_votes


TRACK_IMPORTANCE = as_node("track_importance", tally_votes)
