"""The slots that a policy must leave alone: the first of each head, for pins and recalled text.

    | pinned tokens | span | span | the policy's slots, oldest first | free |

A *span* is a run of evicted tokens that recall has prefilled again. It reserves its slots only
once it is back; until then they are the policy's.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .index_spec import IndexSpec

SINKS = 4  # the first tokens, which draw much attention whatever they are
LONGEST_SPAN = 64
USUAL_SPANS = 4  # of that length; a large budget has more


class NoRoomForRecallError(ValueError):
    """A budget or a model's context is too small for any span."""


def reservable_slots(slots: int, chunk: int) -> int:
    """Return how many of a head's slots may be reserved.

    The policy needs a chunk of them to free, and an eighth more to choose from.
    """
    return max(slots - chunk - math.ceil(slots / 8), 0)


def _slots_for_spans(slots: int, chunk: int) -> int:
    return (reservable_slots(slots, chunk) - SINKS) * 2 // 3  # the rest is left for pins


@dataclass(frozen=True)
class Recall:
    """How much text a sequence can have back at one time."""

    spans: int
    span: int  # the tokens in each
    index: IndexSpec | None = None  # if the model has retrieval heads

    @classmethod
    def within(cls, budget: int, chunk: int, longest: int | None) -> Recall:
        """Size the spans for a mean budget, in a model with ``longest`` positions.

        Together they take at most 2/5 of the budget and 1/6 of the positions. There are as many as
        ``LONGEST_SPAN`` calls for, or up to three if each then still has 12 tokens.
        """
        slots = min(budget * 2 // 5, _slots_for_spans(budget, chunk), USUAL_SPANS * LONGEST_SPAN)
        if slots < 2:
            raise NoRoomForRecallError(
                f"a budget of {budget} with a chunk of {chunk} has no room for recall"
            )
        if longest is not None:
            if longest < 4 * SINKS:
                raise NoRoomForRecallError(
                    f"recall needs {4 * SINKS} positions, but this model has {longest}"
                )
            slots = min(slots, longest // 6)
        spans = max(math.ceil(slots / LONGEST_SPAN), min(slots // 12, 3))
        return cls(spans, slots // spans)

    def grown(self, budgets: Iterable[int], chunk: int, longest: int | None) -> Recall:
        """Add spans, up to half of the smallest budget that takes any, and 1/6 of the positions.

        The spans keep their length, and no head that had room for them loses it.
        """
        taking = [budget for budget in budgets if self.fits(budget, chunk)]
        if not taking or self.spans < USUAL_SPANS:
            return self
        slots = min(min(taking) // 2, _slots_for_spans(min(taking), chunk))
        if longest is not None:
            slots = min(slots, longest // 6)
        return replace(self, spans=max(self.spans, slots // self.span))

    @property
    def slots(self) -> int:
        return self.spans * self.span

    def fits(self, slots: int, chunk: int) -> bool:
        """Whether a head with so many slots takes spans. The smallest heads of a plan do not."""
        return self.slots <= _slots_for_spans(slots, chunk)
