"""The retriever that asks the model: spans come back if its retrieval heads would attend to them.

A *span* is a run of evicted tokens of a fixed length, and a sequence has a few numbered *places*
for spans. The *index* holds the retrieval heads' keys for every token (``key_index.py``).
"""

from pathlib import Path

import numpy as np

from ...layout import Layout
from ..sequence import Sequence, Span
from ..tokens import has_id
from .attention_search import AttentionSearch, Found, attention_to
from .echoes import echoes_of
from .emphasis import emphasized
from .excerpts import QUESTION_WEIGHT, Excerpts, excerpts_of
from .lexical import LONGEST_QUERY, LexicalRetriever
from .links import Links
from .punctuation import Punctuation
from .retriever import ReadQueries, Spans, place_to_fill
from .terms import TokenMatches
from .wanted import attended_spot, missing_tokens, named_spot

TOKENS_PER_STEP = 4096  # a longer index is searched only every few steps, so a step costs no more


class AttentionRetriever:
    """A ``Retriever`` that searches the index with the model's own queries.

    ``lexical`` serves a sequence without an index, and the steps that do not search a long one.
    """

    def __init__(
        self,
        lexical: LexicalRetriever,
        punctuation: Punctuation,
        layout: Layout,
        longest: int | None,
    ) -> None:
        """``longest`` is the number of positions that the model has, if it states one."""
        assert layout.recall is not None and layout.recall.index is not None
        self.lexical = lexical
        self.punctuation = punctuation
        self.spec = layout.recall.index
        self.span_length = layout.recall.span
        self.message_ends = lexical.message_ends
        self.num_recent = round(layout.mean_budget) // 8  # newest tokens that the cache still has
        self.most_asking = 2 * LONGEST_QUERY if longest is None else longest // 2

    def question_start(self, prompt: np.ndarray) -> int:
        return self.lexical.question_start(prompt)

    def for_prompt(
        self, sequence: Sequence, prompt: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        index = sequence.index_for(self.spec)
        if index is None:
            return self.lexical.for_prompt(sequence, prompt, places, read)
        asking = excerpts_of(prompt, self.message_ends, self.punctuation, self.most_asking)
        end = self.question_start(prompt)
        found = self._search(sequence, prompt, asking, end=end, count=places, read=read)
        spans = self._with_question(found, sequence, prompt, places)
        return dict(enumerate(spans[:places]))

    def for_query(
        self, sequence: Sequence, query: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        if sequence.index_for(self.spec) is None:
            return self.lexical.for_query(sequence, query, places, read)
        prompt = np.concatenate([sequence.ids.array, query])
        indices = np.arange(sequence.seen, len(prompt))[-min(LONGEST_QUERY, self.most_asking) :]
        asking = Excerpts(indices, np.full(len(indices), QUESTION_WEIGHT, np.float32))
        found = self._search(sequence, prompt, asking, end=sequence.seen, count=places, read=read)
        return dict(enumerate(emphasized(found, prompt, self.span_length)))

    def for_reply(self, sequence: Sequence, token: int, places: int) -> Spans:
        index = sequence.index_for(self.spec)
        if index is None or not len(index.newest_queries):
            return self.lexical.for_reply(sequence, token, places)
        end = sequence.seen - self.num_recent
        if end - sequence.num_leading < self.span_length:
            return {}
        is_missing = missing_tokens(sequence, end, self.span_length)
        spot = named_spot(sequence, token, is_missing)
        if spot is None and sequence.seen % (1 + sequence.seen // TOKENS_PER_STEP):
            return self.lexical.for_reply(sequence, token, places)

        attention = attention_to(index, index.newest_queries[-1])
        if spot is None:
            spot = attended_spot(sequence, attention, is_missing)
        return {} if spot is None else self._span_for(spot, sequence, attention, places)

    def save(self, folder: Path) -> None:
        """The heads need no file, since they are a part of the graph."""
        self.lexical.save(folder)
        self.punctuation.save(folder)

    def _search(
        self,
        sequence: Sequence,
        prompt: np.ndarray,
        asking: Excerpts,
        *,
        end: int,
        count: int,
        read: ReadQueries,
    ) -> list[Found]:
        """Search the text after the leading tokens, up to ``end``, for some tokens of a prompt."""
        if end - sequence.num_leading < self.span_length or not len(asking.indices):
            return []
        assert sequence.index is not None
        text = sequence.ids.array[:end]
        usable = has_id(text)
        usable[: sequence.num_leading] = False
        ids = prompt[asking.indices]
        echoes = echoes_of(
            prompt, asking, end=end, punctuation=self.punctuation, message_ends=self.message_ends
        )
        search = AttentionSearch(
            sequence.index,
            asking,
            queries=read(ids),
            matches=TokenMatches(text, ids, self.span_length, self.lexical.simhash),
            echoes=echoes,
            usable=usable,
            length=self.span_length,
        )
        found = search.best(count)
        if not found:
            return []
        return Links(text, ids, self.punctuation).added_to(
            found, search.spot_in(found[0]), usable=usable, length=self.span_length, count=count
        )

    def _with_question(
        self, found: list[Found], sequence: Sequence, prompt: np.ndarray, places: int
    ) -> list[Span]:
        """Return the spans, and one for a question which is far from the prompt's end.

        Such a question has been evicted too, and the reply needs it. If it has found the best span
        it comes first. Otherwise it takes the last place, which a reply may give to another span.
        """
        spans = emphasized(found, prompt, self.span_length)
        recent_start = self.question_start(prompt) - self.num_recent
        early = [span for span in found if span.asked_at < recent_start]
        if not early or places < 2 or early[0].asked_at < sequence.pinned:
            return spans
        question = max(early[0].asked_at - self.span_length // 2, sequence.num_leading)
        is_chosen = any(abs(span.start - question) <= self.span_length // 4 for span in spans)
        if is_chosen or not has_id(prompt[question : question + self.span_length]).all():
            return spans
        spans.insert(0 if early[0] is found[0] else places - 1, Span(question))
        return spans

    def _span_for(self, spot: int, sequence: Sequence, attention: np.ndarray, places: int) -> Spans:
        """Return a span that holds a spot, for the place whose span draws the least attention."""
        start = max(spot - self.span_length // 4, sequence.num_leading)
        start = min(start, sequence.seen - self.span_length)
        if any(span.start == start for span in sequence.recalled):
            return {}
        if not has_id(sequence.ids.array[start : start + self.span_length]).all():
            return {}
        drawn = [attention[old.start :][: self.span_length].sum() for old in sequence.recalled]
        return {place_to_fill(drawn, places): Span(start)}
