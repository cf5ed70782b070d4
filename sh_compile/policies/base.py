"""What an eviction policy is given, and what it must answer.

A *slot* is the place of one key and value in a KV head. Queries *vote* for the slots that they
attend to, and a slot's *tally* is the sum of its votes. A head's *budget* is its number of slots,
and an eviction frees a *chunk* of them. *Reserved* slots hold tokens that the user has pinned, or
that recall has brought back after their eviction.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import Role
from ..ops.evicting import take_slots

BIAS = Role.BIAS  # equal to "bias"


@dataclass(frozen=True)
class Queries:
    """The queries of one prefill or decode step: B rows of T tokens."""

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
    held: Tensor | int = 0  # [1], the number of reserved slots, which come first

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
        """Score each slot: [H, S]. The ``chunk`` lowest are freed, the oldest first among equals.

        A slot with ``inf`` is freed only if too few others can be.
        """

    def default_chunk(self, budget: int) -> int:
        """Return the number of slots that an eviction frees, unless the user gives ``chunk``."""
        return max(1, min(budget // 6, 128))

    def smallest_budget(self, chunk: int) -> int:
        """Return the fewest slots with which a head can work."""
        return chunk + 1

    def counters(self, chunk: int) -> int:
        """Return C, the number of counters in a slot's tally; 0 if the policy ignores attention."""
        return 1

    def votes(self, probabilities: Tensor, queries: Queries) -> Tensor:
        """Turn probabilities [B, H, G, T, S] into each query's vote for each slot.

        The votes are averaged over the G query heads of a KV head, and may have 1 in place of G.
        """
        return probabilities

    def weights(self, queries: Queries) -> Tensor | None:
        """Say how much each query's votes count for each counter: [B, C, T], or None for ones."""
        return None

    def survey(self, slots: Slots) -> dict[str, Tensor]:
        """Return new values [H, S] for some of the notes. Called just before ``importance``."""
        return {}

    def absorb(self, slots: Slots, dropped: Tensor) -> Update | None:
        """Fold the slots ``dropped`` [H, n] into others, in place of forgetting them."""
        return None

    def next_tally(self, tally: Tensor) -> Tensor:
        """Return the tally [H, S, C] with which to go on after an eviction."""
        return tally

    def describe(self) -> str:
        """Name the policy and its settings, for reports and to tell saved caches apart."""
        settings = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return f"{type(self).__name__}({settings})"


def newest(slots: Slots, count: int) -> Tensor:
    """Mark the ``count`` newest slots: [S]."""
    return torch.arange(slots.budget, device=slots.positions.device) >= slots.budget - count


def reserved(slots: Slots) -> Tensor:
    """Mark the slots of pinned and recalled tokens, which no policy can free or change: [S]."""
    return torch.arange(slots.budget, device=slots.positions.device) < slots.held


def take(x: Tensor, slots: Tensor) -> Tensor:
    """Gather ``slots`` [H, n] from ``x`` [H, S] or [H, S, W], whole vectors at a time."""
    return x.gather(1, slots) if x.ndim == 2 else take_slots(x, slots)
