"""The default policy: decayed attention, weighted by novelty, and merging in place of dropping.

A *slot* holds one token's key and value in one KV head. A head's *budget* is its number of slots,
and an eviction frees a *chunk* of them. Queries *vote* for slots, by default with their attention
probabilities, and a slot's *tally* sums its votes. A *note* is a further number that is kept for
each slot. ``docs/policies.md`` gives the rule.
"""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..layout import SINKS
from ..ops.evicting import sum_by_target
from ..ops.loops import in_blocks
from ..ops.nearest import FAR, gap_to_earlier, nearest_key
from .base import BIAS, Policy, Slots, Update, newest, reserved, take

BLOCK = 256  # keys compared with all others at a time, which keeps memory linear in the budget
STAGES = 8  # the most runs of such blocks, each compared only with the keys up to its own end


@dataclass(frozen=True)
class Merge(Policy):
    """Free the slots that draw little attention and resemble an earlier key.

    Each is folded into its nearest surviving neighbour, whose ``bias`` is the logarithm of the
    number of tokens that it stands for.
    """

    decay: ClassVar[float] = 2 ** (-1 / 64)  # a half-life of 64 queries
    notes: ClassVar[tuple[str, ...]] = (BIAS, "novelty")

    def smallest_budget(self, chunk: int) -> int:
        return chunk + SINKS + 9  # the 8 newest are spared too, and one slot is left to merge into

    def survey(self, slots: Slots) -> dict[str, Tensor]:
        """Give each fresh slot its novelty: the distance to the nearest earlier key."""
        keys, norms = _centred(slots.keys)
        order = torch.arange(slots.budget, device=keys.device)
        old = slots.budget - slots.fresh
        stage = BLOCK * math.ceil(slots.fresh / BLOCK / STAGES)
        novelty = []
        if old:
            novelty.append(slots.notes["novelty"][:, :old])
        for start in range(old, slots.budget, stage):
            end = min(start + stage, slots.budget)
            nearest = functools.partial(gap_to_earlier, keys, norms, start, end)
            gap = in_blocks(nearest, order[start:end], BLOCK)
            squared_norms = norms[:, start:end]
            # The floor is above rounding noise, which would otherwise rank repeated keys.
            novelty.append(torch.maximum(gap + squared_norms, 1e-5 * squared_norms))
        return {"novelty": torch.cat(novelty, 1)}

    def importance(self, slots: Slots) -> Tensor:
        attention = slots.tally[..., 0] / self._voters(slots)
        # The constant term lets novelty rank the slots that have drawn no attention.
        worth = (attention + 0.3 / slots.budget) * slots.notes["novelty"]
        return torch.where(self._spared(slots), math.inf, worth)

    def absorb(self, slots: Slots, dropped: Tensor) -> Update:
        into = self._neighbours(slots, dropped)  # [H, n]
        voters = self._voters(slots)
        attention = slots.tally[..., 0] / voters
        weight = attention + 1e-12  # so that slots which drew nothing at all are simply averaged
        count = slots.notes[BIAS].exp()

        def pooled(x: Tensor, by: Tensor | None = None) -> Tensor:
            """Add to each target's ``x`` that of all the slots folded into it: [H, n, W]."""
            target = take(x, into)
            source = take(x, dropped)
            if by is not None:
                target = target * take(by, into)
                source = source * take(by, dropped)
            return target + sum_by_target(source, into)

        sums = pooled(torch.stack([weight, attention, count], -1))
        total = sums[..., :1]
        weight = weight[..., None]
        return Update(
            slots=into,
            keys=pooled(slots.keys, weight) / total,
            values=pooled(slots.values, weight) / total,
            tally=sums[..., 1:2] * take(voters[..., None], into),
            notes={BIAS: sums[..., 2].log()},
        )

    def _neighbours(self, slots: Slots, dropped: Tensor) -> Tensor:
        """Find the slot that each dropped one is folded into: itself if it is simply forgotten."""
        keys, norms = _centred(slots.keys)
        closed = self._spared(slots) | reserved(slots)
        if slots.expired is not None:
            closed = closed | slots.expired
        # The slight tilt decides between equal keys, for the newer one.
        order = torch.arange(slots.budget, device=keys.device).type_as(keys)
        tilt = 1 - 1e-6 * order / slots.budget
        norms = torch.where(closed, FAR, norms * tilt).scatter(1, dropped, FAR)
        gap, nearest = nearest_key(take(keys, dropped), keys, norms)
        has_neighbour = gap < FAR / 2
        if slots.expired is not None:
            has_neighbour = has_neighbour & ~slots.expired.gather(1, dropped)
        return torch.where(has_neighbour, nearest, dropped)

    def _voters(self, slots: Slots) -> Tensor:
        """Compute the decayed number of queries that have seen each slot."""
        age = (slots.seen - slots.positions).type_as(slots.tally)
        return (1 - (age * math.log(self.decay)).exp()) / (1 - self.decay)

    def _spared(self, slots: Slots) -> Tensor:
        """Mark the slots [H, S] that are neither freed nor merged into: sinks and the newest."""
        recent = max(slots.budget // 4, slots.chunk + 8) - slots.chunk  # less the incoming chunk
        return (slots.positions < SINKS) | newest(slots, recent)


def _centred(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return keys less their mean, and their squared norms. Some models' keys share an offset."""
    keys = keys - keys.mean(1, keepdim=True)
    return keys, (keys * keys).sum(-1)
