"""When a row starts over at fresh positions, and with which tokens.

    text        | lead |      skipped      |   newest   | next token
    positions   | 0 .. |                   | .. lead+K  |

Stored keys cannot be moved without code for each scheme of positions, but tokens can be read again.
Both choices follow from the ids alone, so a row restarts alike however its tokens are fed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..row import Row

MOST_POSITIONS = 2**30  # of a model that states no limit; the cache counts them in 32 bits


@dataclass(frozen=True)
class Restarts:
    longest: int  # the positions that the model has
    earliest: int  # from this position on, the end of a message is reason enough
    kept: int  # about so many newest tokens are read again
    message_ends: Sequence[int]

    @classmethod
    def of(cls, longest: int | None, budget: int, message_ends: Sequence[int]) -> "Restarts":
        longest = longest or MOST_POSITIONS
        earliest = max(longest - longest // 8, budget)
        return cls(longest, earliest, min(max(budget, longest // 8), longest // 3), message_ends)

    @property
    def most_pinned(self) -> int:
        return self.longest // 4

    def room(self, row: Row, coming: np.ndarray) -> int:
        """How many tokens a row may take before it restarts, as far as those coming can tell."""
        if row.position + len(coming) < min(self.earliest, self.longest):
            return self.longest - row.position
        return self._room(row.position, np.append(row.text[-1] if row.seen else -1, coming))

    def resume(self, text: np.ndarray) -> int:
        """Where the newest tokens begin: after the end of a message, if one is near."""
        least = self.kept * 3 // 4
        most = self.kept * 3 // 2
        lengths = most - self._ends(text[-most - 1 : -least])
        return len(text) - int(min(lengths, key=lambda n: abs(n - self.kept), default=self.kept))

    def last(self, row: Row, coming: np.ndarray) -> int | None:
        """Before which of the coming tokens a row will last restart, if before any."""
        text = np.append(row.text, coming)
        found = None
        at = max(row.seen, 1)
        skipped = row.skipped
        while (at := at + self._room(at - skipped, text[at - 1 :])) < len(text):
            found = at - row.seen
            skipped = self.resume(text[:at]) - row.lead
        return found

    def _room(self, position: int, tokens: np.ndarray) -> int:
        """``tokens`` begins with the one before ``position``."""
        left = self.longest - position
        early = max(self.earliest - position, 0)
        ends = self._ends(tokens[early:left])
        return early + int(ends[0]) if len(ends) else left

    def _ends(self, tokens: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(tokens, self.message_ends))
