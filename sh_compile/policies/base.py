"""What a policy is given, and what it must answer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import Role

BIAS = Role.BIAS  # equal to "bias"


@dataclass(frozen=True)
class Queries:
    """The queries of one step: B rows of T tokens."""

    positions: Tensor  # [B, T]
    next_eviction: Tensor  # [B, 1], the position before which each row next frees slots
    chunk: int


@dataclass(frozen=True)
class Slots:
    """H full heads of one row, about to free ``chunk`` of their S slots. Oldest slot first."""

    keys: Tensor  # [H, S, D]
    values: Tensor  # [H, S, Dv]
    positions: Tensor  # [H, S]
    tally: Tensor  # [H, S, C], the sum of the votes for each slot
    notes: dict[str, Tensor]  # [H, S] each, named by Policy.notes
    expired: Tensor | None  # [H, S], true where a sliding window has passed the slot for good
    seen: Tensor  # [1], the position of the next token
    chunk: int
    fresh: int  # the last `fresh` slots were written since the previous eviction
    held: Tensor | int = 0  # [1], so many first slots are pinned or recalled, and stay as they are

    @property
    def budget(self) -> int:
        return self.positions.shape[1]


@dataclass(frozen=True)
class Update:
    """New contents for some slots. A slot may be named twice, with the same contents."""

    slots: Tensor  # [H, n]
    keys: Tensor  # [H, n, D]
    values: Tensor  # [H, n, Dv]
    tally: Tensor  # [H, n, C]
    notes: dict[str, Tensor]  # [H, n] each; those left out are unchanged


class Policy(ABC):
    """Decides which tokens a full head gives up. Subclass it and write ``importance``.

    By default ``slots.tally[..., 0]`` is the attention that each slot has drawn so far. The other
    members change what is tallied. All methods are traced, so they must use torch operations and
    must not branch on the values in a tensor.
    """

    decay: ClassVar[float] = 1.0
    """Each query multiplies the tally by this before it votes."""

    notes: ClassVar[tuple[str, ...]] = ()
    """Further numbers kept for each slot, from zero. ``BIAS``, if listed, is added to scores."""

    @abstractmethod
    def importance(self, slots: Slots) -> Tensor:
        """[H, S]. The ``chunk`` lowest go, the oldest first among equals; ``inf`` spares a slot."""

    def default_chunk(self, budget: int) -> int:
        return max(1, min(budget // 6, 128))

    def smallest_budget(self, chunk: int) -> int:
        return chunk + 1

    def counters(self, chunk: int) -> int:
        """C, the number of counters in each slot's tally; 0 if the policy ignores attention."""
        return 1

    def votes(self, probabilities: Tensor, queries: Queries) -> Tensor:
        """[B, H, G, T, S] -> each query's vote for each slot; averaged over G, which may be 1."""
        return probabilities

    def weights(self, queries: Queries) -> Tensor | None:
        """[B, C, T], how much each query's votes count for each counter; None for all ones."""
        return None

    def survey(self, slots: Slots) -> dict[str, Tensor]:
        """Notes to bring up to date just before an eviction."""
        return {}

    def absorb(self, slots: Slots, dropped: Tensor) -> Update | None:
        """Fold the slots ``dropped`` [H, n] into others, in place of forgetting them."""
        return None

    def next_tally(self, tally: Tensor) -> Tensor:
        """The tally [H, S, C] with which to go on after an eviction."""
        return tally

    def describe(self) -> str:
        """Names the policy and its settings in reports, and tells saved caches apart."""
        settings = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return f"{type(self).__name__}({settings})"


def newest(slots: Slots, count: int) -> Tensor:
    """[S], true for the ``count`` newest slots."""
    return torch.arange(slots.budget, device=slots.positions.device) >= slots.budget - count


def held(slots: Slots) -> Tensor:
    """[S], true for the slots that no policy can free or change."""
    return torch.arange(slots.budget, device=slots.positions.device) < slots.held


def take(x: Tensor, slots: Tensor) -> Tensor:
    """[H, S] or [H, S, W] at ``slots`` [H, n] -> [H, n] or [H, n, W], whole rows at a time."""
    if x.ndim == 2:
        return x.gather(1, slots)
    heads, size, _ = x.shape
    flat = slots + size * torch.arange(heads, device=x.device)[:, None]
    return torch.embedding(x.flatten(0, 1), flat)
