"""When a sequence restarts at fresh positions, and with which of its tokens.

Near the model's position limit, a sequence drops its cache, and prefills its leading tokens and its
newest ones again from position 0. The skipped tokens between them can still be recalled, that is,
found by a search and prefilled again. The *leading* tokens are those that the user has *pinned*
against eviction, but at least the first four, the attention sinks.

    text        | leading |      skipped      |       newest       | next token
    positions   | 0 ...   |                   | ... leading + kept |

So after a restart, a token's *position*, which the model sees, is its *index* in the text less the
number of skipped tokens.

Cached keys cannot be moved without code for each scheme of positions, but tokens can be prefilled
again. When to restart and what to keep follow from the ids alone, so a sequence restarts alike
however its tokens are split into calls.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..sequence import Sequence
from ..tokens import NO_ID, has_id

MOST_POSITIONS = 2**30  # for a model that states no limit; the cache counts positions in 32 bits


@dataclass(frozen=True)
class Restarts:
    """The rule for restarts. It only computes; the ``Recaller`` carries them out.

    A restart always leaves room to go on. The leading tokens take at most 1/4 of the positions,
    and the newest at most 3/2 of 1/3, so together 3/4. The next restart comes at 7/8 or later.
    """

    longest: int  # the model's number of positions; a sequence that has used them all must restart
    earliest: int  # from this position on, a sequence restarts at the end of a chat message
    kept: int  # about so many newest tokens are prefilled again
    message_ends: tuple[int, ...]  # the ids that end a message

    @classmethod
    def of(cls, longest: int | None, budget: int, message_ends: tuple[int, ...]) -> Restarts:
        """Return the rule for a model with ``longest`` positions and ``budget`` slots a KV head.

        With 8192 positions and a budget of 512, a sequence restarts at the first end of a message
        from 7168 on, or else at 8192, and keeps about 1024 tokens.
        """
        longest = longest or MOST_POSITIONS
        return cls(
            longest=longest,
            # A text that fits the budget is exact, so the end of a message must not restart it.
            earliest=max(longest - longest // 8, budget),
            kept=min(max(budget, longest // 8), longest // 3),
            message_ends=message_ends,
        )

    @property
    def most_pinned(self) -> int:
        """The most pinned tokens that leave enough positions for a restart to be of use."""
        return self.longest // 4

    def can_restart(self, sequence: Sequence, coming: np.ndarray) -> bool:
        """Whether a sequence that will get these tokens could be prefilled again from its ids.

        A token that came as an embedding has no id, and so cannot be prefilled again.
        """
        if sequence.ids.missing or sequence.pinned > self.most_pinned:
            return False
        return bool(has_id(coming).all())

    def is_near(self, sequence: Sequence) -> bool:
        """Whether a restart could be due before the sequence's next token."""
        return sequence.position >= min(self.earliest, self.longest)

    def room(self, sequence: Sequence, coming: np.ndarray) -> int:
        """Return how many tokens a sequence may take before it restarts; 0 if it must do so now.

        Only ``coming`` is searched for the end of a message, so later tokens may lower the result.
        """
        if self._stays_short_of_restart(sequence, coming):
            return self.longest - sequence.position
        last_token = sequence.ids.array[-1] if sequence.seen else NO_ID
        return self._room(sequence.position, np.append(last_token, coming))

    def newest_start(self, text: np.ndarray) -> int:
        """Return the index in ``text`` of the first of the newest tokens that a restart keeps.

        They begin with a message if that keeps 3/4 to 3/2 of ``kept``, and else number ``kept``.
        """
        fewest_kept = self.kept * 3 // 4
        most_kept = self.kept * 3 // 2
        # For each end of a message in that range, the number of tokens that follow it.
        lengths = most_kept - self._message_ends_in(text[-most_kept - 1 : -fewest_kept])
        length = min(lengths, key=lambda length: abs(length - self.kept), default=self.kept)
        return len(text) - int(length)

    def last_restart(self, sequence: Sequence, coming: np.ndarray) -> int | None:
        """Return how many of the coming tokens precede the last restart among them, or None."""
        if self._stays_short_of_restart(sequence, coming):
            return None
        text = np.append(sequence.ids.array, coming)
        num_before_restart = None
        index = max(sequence.seen, 1)  # in the text; `_room` needs the token before it
        skipped = sequence.skipped
        while True:
            index += self._room(position=index - skipped, tokens=text[index - 1 :])
            if index >= len(text):
                return num_before_restart
            num_before_restart = index - sequence.seen
            skipped = self.newest_start(text[:index]) - sequence.num_leading

    def _stays_short_of_restart(self, sequence: Sequence, coming: np.ndarray) -> bool:
        """Whether the coming tokens end before the first position at which a restart can be due."""
        return sequence.position + len(coming) < min(self.earliest, self.longest)

    def _room(self, position: int, tokens: np.ndarray) -> int:
        """Count the tokens that may be added before a restart, if the next is at ``position``.

        ``tokens`` is the last token that was added, followed by the coming ones. So an index into
        it is also a count: if ``tokens[n]`` ends a message, the restart follows n new tokens.
        """
        until_limit = self.longest - position
        until_earliest = max(self.earliest - position, 0)
        ends = self._message_ends_in(tokens[until_earliest:until_limit])
        return until_earliest + int(ends[0]) if len(ends) else until_limit

    def _message_ends_in(self, tokens: np.ndarray) -> np.ndarray:
        """Return the indices of the tokens that end a message."""
        return np.flatnonzero(np.isin(tokens, self.message_ends))
