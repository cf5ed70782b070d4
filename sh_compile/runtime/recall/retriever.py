"""What recall asks of a search: which spans of a sequence's evicted text should come back."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from ..sequence import Sequence, Span

# A sequence has a few places for spans, numbered from 0, and filled in that order. This maps some
# places to their new spans. The others stay as they are.
Spans = Mapping[int, Span]
# Runs the model on some ids, apart from the cache, and returns the queries of its retrieval heads.
ReadQueries = Callable[[np.ndarray], np.ndarray]


class Retriever(Protocol):
    """Chooses spans: runs of a sequence's own tokens, all of the length ``layout.recall.span``."""

    @property
    def message_ends(self) -> tuple[int, ...]:
        """The token ids that end a chat message."""

    def question_start(self, prompt: np.ndarray) -> int:
        """Return the index from which a prompt's tokens are prefilled after the spans."""

    def for_prompt(
        self, sequence: Sequence, prompt: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        """Choose up to ``places`` spans for a prompt. The sequence has reached its question."""

    def for_query(
        self, sequence: Sequence, query: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        """Choose up to ``places`` spans for token ids that the caller says are the question."""

    def for_reply(self, sequence: Sequence, token: int, places: int) -> Spans:
        """Choose spans as a reply goes on, just before ``token`` is added. Usually none."""

    def save(self, folder: Path) -> None:
        """Write the files from which a saved or exported model builds this retriever again."""


def place_to_fill(usefulness: list[float], places: int) -> int:
    """Return the place for a span that a reply calls for, given the use of those that are back.

    That is a free place if there is one. The first two fifths of the places, or at least one, keep
    the spans that the prompt got, unless there is no other place.
    """
    if len(usefulness) < places:
        return len(usefulness)
    kept = min(max(places * 2 // 5, 1), len(usefulness) - 1)
    return kept + int(np.argmin(usefulness[kept:]))
