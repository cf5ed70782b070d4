"""When a row starts over at fresh positions, and with which tokens.

    text        | lead |      skipped      |   newest   | next token
    positions   | 0 .. |                   | .. lead+K  |

Stored keys cannot be moved without code for each scheme of positions, but tokens can be read again.
Both choices follow from the ids alone, so a row restarts alike however its tokens are fed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Restarts:
    longest: int  # the positions that the model has
    earliest: int  # from this position on, the end of a message is reason enough
    kept: int  # about so many newest tokens are read again
    message_ends: Sequence[int]

    @classmethod
    def of(cls, longest: int, budget: int, message_ends: Sequence[int]) -> "Restarts":
        earliest = max(longest - longest // 8, budget)
        return cls(longest, earliest, min(max(budget, longest // 8), longest // 3), message_ends)

    @property
    def most_pinned(self) -> int:
        return self.longest // 4

    def room(self, position: int, tokens: np.ndarray) -> int:
        """How many tokens fit from ``position`` on. ``tokens`` begins with the one before it."""
        left, early = self.longest - position, max(self.earliest - position, 0)
        ends = self._ends(tokens[early:left]) if early < len(tokens) else ()
        return early + int(ends[0]) if len(ends) else left

    def resume(self, text: np.ndarray) -> int:
        """Where the newest tokens begin: after the end of a message, if one is near."""
        least, most = self.kept * 3 // 4, self.kept * 3 // 2
        lengths = most - self._ends(text[-most - 1 : -least])
        return len(text) - int(min(lengths, key=lambda n: abs(n - self.kept), default=self.kept))

    def last(self, text: np.ndarray, skipped: int, seen: int, lead: int) -> int | None:
        """Before which token a row that has ``seen`` some of ``text`` last restarts, if any."""
        found, seen = None, max(seen, 1)
        while (seen := seen + self.room(seen - skipped, text[seen - 1 :])) < len(text):
            found, skipped = seen, self.resume(text[:seen]) - lead
        return found

    def _ends(self, tokens: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(tokens, self.message_ends))
