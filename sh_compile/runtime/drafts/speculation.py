"""What drafting keeps for one reply from step to step.

A step sums the attention of all its tokens into the cache's tallies, so it can be taken back only
as a whole. If a draft is rejected midway, the row therefore returns to where the step began. The
tokens that were accepted are then its *backlog*, which goes in front of the next step's tokens.
A row with a backlog is a valid cache, of a text that is a few tokens shorter.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..sequence import Sequence
from ..tokens import NO_TOKENS
from .lookup import Draft, Drafter

LONGEST_DRAFT = 15


class DraftUse(NamedTuple):
    """What drafts have meant for one reply so far."""

    drafted: int = 0  # the tokens that were verified
    accepted: int = 0  # those of them that the reply took


class Speculation:
    """One reply's drafter, and the tokens that its row of the cache has yet to take."""

    def __init__(
        self, max_new_tokens: int, end_ids: Collection[int], longest_draft: int = LONGEST_DRAFT
    ) -> None:
        """A reply's last token is never fed, so no draft reaches its length or an end token."""
        self.use = DraftUse()
        self.ahead: Sequence | None = None  # the row's sequence with its backlog, if it has one
        self._drafter = Drafter(end_ids)
        self._longest_draft = longest_draft
        self._tokens_to_feed = max_new_tokens - 1

    def backlog(self, cached: Sequence) -> np.ndarray:
        """Return the accepted tokens that follow ``cached``, the sequence of the reply's row."""
        if self.ahead is None:
            return NO_TOKENS
        return self.ahead.ids.array[cached.seen :].astype(np.int64)

    def add(self, token: int) -> None:
        """Take note of the reply's next token, which is being fed."""
        self._tokens_to_feed -= 1
        self._drafter.learn(token)

    def draft(self, cached: Sequence, token: int) -> Draft:
        """Guess what follows ``token``, the one that was added last."""
        text = (self.ahead or cached).ids.array
        return self._drafter.propose(text, token, min(self._longest_draft, self._tokens_to_feed))

    def count(self, *, drafted: int = 0, accepted: int = 0) -> None:
        self.use = DraftUse(self.use.drafted + drafted, self.use.accepted + accepted)
