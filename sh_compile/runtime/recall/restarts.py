"""When a sequence restarts at fresh positions, and with which of its tokens.

Near the model's position limit, a sequence drops its cache, and prefills its leading tokens and its
newest ones again from position 0. What lies between them can still be recalled.

    text        | leading |      skipped      |      newest       | next token
    positions   | 0 ...   |                   | ... leading + kept |

Cached keys cannot be moved without code for each scheme of positions, but tokens can be prefilled
again. Both choices follow from the ids alone, so a sequence restarts alike however it is fed.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..sequence import Sequence
from ..tokens import NO_ID, has_id

MOST_POSITIONS = 2**30  # for a model that states no limit; the cache counts positions in 32 bits


@dataclass(frozen=True)
class Restarts:
    """The rule for restarts. It only computes; the ``Recaller`` carries them out."""

    longest: int  # the positions that the model has
    earliest: int  # from this position on, a sequence restarts at the end of a chat message
    kept: int  # about so many newest tokens are prefilled again
    message_ends: tuple[int, ...]  # the ids that end a message

    @classmethod
    def of(cls, longest: int | None, budget: int, message_ends: tuple[int, ...]) -> Restarts:
        longest = longest or MOST_POSITIONS
        return cls(
            longest=longest,
            earliest=max(longest - longest // 8, budget),
            kept=min(max(budget, longest // 8), longest // 3),
            message_ends=message_ends,
        )

    @property
    def most_pinned(self) -> int:
        """The longest pin that leaves enough positions for a restart to be of use."""
        return self.longest // 4

    def can_restart(self, sequence: Sequence, coming: np.ndarray) -> bool:
        """Whether a sequence that will get these tokens could be prefilled again from its ids."""
        if sequence.ids.missing or sequence.pinned > self.most_pinned:
            return False
        return bool(has_id(coming).all())

    def room(self, sequence: Sequence, coming: np.ndarray) -> int:
        """Return how many tokens a sequence may take before it restarts, as far as these tell."""
        if sequence.position + len(coming) < min(self.earliest, self.longest):
            return self.longest - sequence.position
        last_token = sequence.ids.array[-1] if sequence.seen else NO_ID
        return self._room(sequence.position, np.append(last_token, coming))

    def newest_start(self, text: np.ndarray) -> int:
        """Return where the tokens that a restart keeps begin: at a message, if one is near."""
        shortest = self.kept * 3 // 4
        longest = self.kept * 3 // 2
        lengths = longest - self._message_ends_in(text[-longest - 1 : -shortest])
        length = min(lengths, key=lambda length: abs(length - self.kept), default=self.kept)
        return len(text) - int(length)

    def last_restart(self, sequence: Sequence, coming: np.ndarray) -> int | None:
        """Return the index of the last coming token before which a sequence restarts, if any."""
        if sequence.position + len(coming) < min(self.earliest, self.longest):
            return None
        text = np.append(sequence.ids.array, coming)
        found = None
        index = max(sequence.seen, 1)
        skipped = sequence.skipped
        while True:
            index += self._room(index - skipped, text[index - 1 :])
            if index >= len(text):
                return found
            found = index - sequence.seen
            skipped = self.newest_start(text[:index]) - sequence.num_leading

    def _room(self, position: int, tokens: np.ndarray) -> int:
        """Count the tokens from ``position`` to the next restart. ``tokens`` starts one earlier."""
        until_limit = self.longest - position
        until_earliest = max(self.earliest - position, 0)
        ends = self._message_ends_in(tokens[until_earliest:until_limit])
        return until_earliest + int(ends[0]) if len(ends) else until_limit

    def _message_ends_in(self, tokens: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(tokens, self.message_ends))
