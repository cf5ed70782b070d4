"""The retriever that matches token ids: spans come back if they share rare tokens with a query.

The query is the end of the prompt, and later the newest tokens of the reply. A *span* is a run of
evicted tokens of a fixed length. A sequence has a few numbered *places* for spans in its cache,
after its *leading* tokens, which are never evicted.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ...layout import Layout
from ...layout.formats.manifest import SIMHASHES
from ..sequence import Sequence, Span
from ..tokens import has_id
from .retriever import ReadQueries, Spans, place_to_fill
from .search import Search
from .simhash import SimHashTable

QUESTION = 64  # so many last tokens of a prompt are its question, and are prefilled after the spans
LONGEST_QUERY = 256  # of a query that a caller gives, only so many last tokens count
REPLY_QUERY = 16  # so many newest tokens are searched for while decoding
SEARCH_INTERVAL = 4  # tokens between those searches
# Loading a span costs several decode steps. So a reply gets one only if it scores at least this
# much, and at least this many times as much as any span that is back already.
LEAST_SCORE = 3.4
MARGIN = 1.5


class LexicalRetriever:
    """A ``Retriever`` that needs no index: it searches the sequence's ids themselves."""

    def __init__(self, simhash: SimHashTable, message_ends: Iterable[int], layout: Layout) -> None:
        assert layout.recall is not None
        self.simhash = simhash
        self.message_ends = tuple(message_ends)
        self.span_length = layout.recall.span
        self.budget = round(layout.mean_budget)

    def question_start(self, prompt: np.ndarray) -> int:
        return max(len(prompt) - min(QUESTION, self.budget // 3), 0)

    def for_prompt(
        self, sequence: Sequence, prompt: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        # The search ends before the question, which would otherwise find itself.
        start = self.question_start(prompt)
        return self._best(sequence, prompt[start:], places, end=start)

    def for_query(
        self, sequence: Sequence, query: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        return self._best(sequence, query[-LONGEST_QUERY:], places, end=sequence.seen)

    def for_reply(self, sequence: Sequence, token: int, places: int) -> Spans:
        if sequence.seen % SEARCH_INTERVAL:
            return {}
        ids = sequence.ids.array
        query = np.append(ids[-(REPLY_QUERY - 1) :], token)
        # The newest text is still in the cache, and a reply is apt to repeat its question's words.
        end = sequence.seen - max(self.budget // 4, REPLY_QUERY)
        search = self._search(sequence, query, end)
        best = [] if search is None else search.best(1)
        if search is None or not best:
            return {}

        start = sequence.num_leading + best[0]
        starts = np.array([start, *(span.start for span in sequence.recalled)])
        score, *scores_of_recalled = search.scores(
            ids[starts[:, None] + np.arange(self.span_length)]
        )
        if score < max(LEAST_SCORE, MARGIN * max(scores_of_recalled, default=0)):
            return {}
        return {place_to_fill(scores_of_recalled, places): Span(start)}

    def save(self, folder: Path) -> None:
        self.simhash.simhashes.tofile(folder / SIMHASHES)

    def _best(self, sequence: Sequence, query: np.ndarray, places: int, end: int) -> Spans:
        search = self._search(sequence, query, end)
        if search is None:
            return {}
        return dict(enumerate(Span(sequence.num_leading + start) for start in search.best(places)))

    def _search(self, sequence: Sequence, query: np.ndarray, end: int) -> Search | None:
        """Search the text after the leading tokens, up to ``end``. Return None if no span fits."""
        query = query[has_id(query)]
        if end - sequence.num_leading < self.span_length or not len(query):
            return None
        text = sequence.ids.array[sequence.num_leading : end]
        return Search(text, query, self.span_length, self.simhash)
