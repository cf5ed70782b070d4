"""The policies that only drop tokens.

A *slot* holds one token's key and value in one KV head. A head's *budget* is its number of slots,
and an eviction frees a *chunk* of them. Queries *vote* for slots, by default with their attention
probabilities, and a slot's *tally* sums its votes. The slots of lowest *importance* are freed, and
``inf`` spares a slot.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import check_count
from ..ops.importance import votes_below_uniform
from .base import Policy, Queries, Slots, newest


@dataclass(frozen=True)
class Window(Policy):
    """Keep the first tokens and the newest (StreamingLLM; Xiao et al., arXiv 2309.17453)."""

    sinks: int = 4

    def __post_init__(self) -> None:
        check_count("sinks", self.sinks, least=0)

    def smallest_budget(self, chunk: int) -> int:
        return chunk + max(self.sinks, 1)

    def counters(self, chunk: int) -> int:
        return 0  # attention is ignored, so there is no tally

    def importance(self, slots: Slots) -> Tensor:
        return torch.where(slots.positions < self.sinks, math.inf, 0.0)  # ties go oldest first


@dataclass(frozen=True)
class H2O(Policy):
    """Keep recent tokens in half the budget, and those that drew most attention in the other.

    Zhang et al., arXiv 2306.14048. The incoming chunk counts towards the recent half.
    """

    def importance(self, slots: Slots) -> Tensor:
        recent = newest(slots, slots.budget // 2 - slots.chunk)
        attention = slots.tally[..., 0]  # [H, S], summed over all queries so far
        return torch.where(recent, math.inf, attention)


@dataclass(frozen=True)
class Scissorhands(Policy):
    """Drop the ``m`` tokens that the last ``w`` queries most often rated below average.

    Liu et al., arXiv 2305.17118. The ``r`` newest are spared, and ``m`` is half the budget unless
    given. A query votes against each slot that gets less than a uniform share of its attention.

    The paper keeps the votes of the last ``w`` queries. Here a slot's tally has one counter for
    each coming eviction instead, which sums the votes of the ``w`` queries before that eviction.
    """

    w: int = 400
    r: int = 10
    m: int | None = None

    def __post_init__(self) -> None:
        check_count("w", self.w)
        check_count("r", self.r, least=0)
        if self.m is not None:
            check_count("m", self.m)

    def default_chunk(self, budget: int) -> int:
        return self.m or max(1, budget // 2)

    def smallest_budget(self, chunk: int) -> int:
        if self.m not in (None, chunk):
            raise ValueError(f"chunk={chunk} contradicts m={self.m}: they are the same setting")
        return chunk + max(self.r, 1)

    def counters(self, chunk: int) -> int:
        return math.ceil(self.w / chunk)

    def votes(self, probabilities: Tensor, queries: Queries) -> Tensor:
        return votes_below_uniform(probabilities, queries.positions)

    def weights(self, queries: Queries) -> Tensor:
        """Mark the queries that are among the last ``w`` before each coming eviction: [B, C, T]."""
        coming = torch.arange(self.counters(queries.chunk), device=queries.positions.device)
        evictions = queries.next_eviction + coming * queries.chunk  # [B, C], their positions
        return queries.positions[:, None, :] >= evictions[:, :, None] - self.w

    def importance(self, slots: Slots) -> Tensor:
        votes_against = slots.tally[..., 0]  # [H, S], the counter of this eviction
        return torch.where(newest(slots, self.r), math.inf, -votes_against)

    def next_tally(self, tally: Tensor) -> Tensor:
        # This eviction's counter is dropped, and a new one starts for the furthest eviction.
        return torch.cat([tally, torch.zeros_like(tally[..., :1])], -1)[..., 1:]
