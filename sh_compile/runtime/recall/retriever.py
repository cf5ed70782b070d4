"""What recall asks of a search: which spans of a sequence's evicted text should come back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from ..sequence import Sequence

# A sequence has a few places for spans, numbered from 0, and filled in that order. This maps a
# place to the index in the text at which the span for it starts. Other places stay as they are.
Spans = Mapping[int, int]


class Retriever(Protocol):
    """Chooses spans: runs of a sequence's own tokens, all of the length ``layout.recall.span``."""

    @property
    def message_ends(self) -> tuple[int, ...]:
        """The token ids that end a chat message."""

    def question_start(self, prompt: np.ndarray) -> int:
        """Return the index from which a prompt's tokens are taken for its question."""

    def for_question(
        self, sequence: Sequence, question: np.ndarray, places: int, num_prefilled: int = 0
    ) -> Spans:
        """Choose up to ``places`` spans that a question calls for.

        The question's first ``num_prefilled`` tokens are the sequence's last ones already.
        """

    def for_reply(self, sequence: Sequence, token: int, places: int) -> Spans:
        """Choose spans as a reply goes on, just before ``token`` is added. Usually none."""

    def save(self, folder: Path) -> None:
        """Write the files from which a saved or exported model builds this retriever again."""
