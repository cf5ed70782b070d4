"""The slots that a policy must leave alone: the first of each head, for pins and recalled text.

    | pinned tokens | span | span | span | the policy's slots, oldest first | free |

Until a row recalls something, the spans' slots keep the tokens that first filled them.
"""

import math
from dataclasses import dataclass

SINKS = 4  # the first tokens, which draw much attention whatever they are
SPAN, SPANS = 64, 4  # the most that are recalled


def spare(slots: int, chunk: int) -> int:
    """How many slots of a head may be held. It needs a chunk to free, and an eighth to choose."""
    return max(slots - chunk - math.ceil(slots / 8), 0)


def _for_spans(slots: int, chunk: int) -> int:
    return (spare(slots, chunk) - SINKS) * 2 // 3  # the rest is for pins


@dataclass(frozen=True)
class Recall:
    """How much text a row can have back at one time."""

    spans: int
    span: int  # tokens

    @classmethod
    def within(cls, budget: int, chunk: int, longest: int | None) -> "Recall":
        """For a mean budget, in a model with so many positions."""
        slots = min(budget * 2 // 5, _for_spans(budget, chunk), SPANS * SPAN)
        if slots < 2:
            raise ValueError(f"a budget of {budget} with a chunk of {chunk} has no room for recall")
        if longest is not None and longest < 4 * SINKS:
            raise ValueError(f"recall needs {4 * SINKS} positions, but this model has {longest}")
        slots = min(slots, longest // 6) if longest else slots
        spans = max(math.ceil(slots / SPAN), min(slots // 12, 3))
        return cls(spans, slots // spans)

    @property
    def slots(self) -> int:
        return self.spans * self.span

    def fits(self, slots: int, chunk: int) -> bool:
        """Whether a head takes the spans. The smallest of a plan do without."""
        return self.slots <= _for_spans(slots, chunk)
