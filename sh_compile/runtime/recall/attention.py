"""The retriever that asks the model: spans come back if its retrieval heads would attend to them.

A *span* is a run of evicted tokens of a fixed length, and a sequence has a few numbered *places*
for spans. The *index* holds the retrieval heads' keys for every token (``key_index.py``).
"""

from pathlib import Path

import numpy as np

from ...layout import Layout
from ..key_index import KeyIndex
from ..sequence import Sequence
from ..tokens import has_id
from .attention_search import AttentionSearch, Found, attention_to
from .excerpts import Excerpts, excerpts_of
from .lexical import LONGEST_QUERY, LexicalRetriever
from .punctuation import Punctuation
from .retriever import ReadQueries, Spans, place_to_fill
from .terms import TokenMatches

# A reply gets a span if its last token gives this share of its attention to one spot that is not in
# the cache. A spot is the tokens within SPOT of the one that draws most.
LEAST_ATTENTION = 0.25
SPOT = 4
# Less will do if the reply ends in the tokens that lead up to the spot, as a list's next item does.
# Other faint attention is common in free prose, and each span costs several decode steps.
LEAD = 3
LEAST_ATTENTION_AFTER_LEAD = 0.05
LOOKAHEAD = 6  # the reply is likely to copy so many tokens after a spot, so they must be back too
TOKENS_PER_STEP = 4096  # a longer index is searched only every few steps, so a step costs no more


class AttentionRetriever:
    """A ``Retriever`` that searches the index with the model's own queries.

    ``lexical`` serves a sequence without an index, and finds a reply's rare tokens.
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
        starts = self._with_question(found, sequence, prompt, places)
        return dict(enumerate(starts[:places]))

    def for_query(
        self, sequence: Sequence, query: np.ndarray, places: int, read: ReadQueries
    ) -> Spans:
        if sequence.index_for(self.spec) is None:
            return self.lexical.for_query(sequence, query, places, read)
        prompt = np.concatenate([sequence.ids.array, query])
        indices = np.arange(sequence.seen, len(prompt))[-min(LONGEST_QUERY, self.most_asking) :]
        asking = Excerpts(indices, np.ones(len(indices), np.float32))
        found = self._search(sequence, prompt, asking, end=sequence.seen, count=places, read=read)
        return {place: span.start for place, span in enumerate(found)}

    def for_reply(self, sequence: Sequence, token: int, places: int) -> Spans:
        index = sequence.index_for(self.spec)
        if index is None or not len(index.newest_queries):
            return self.lexical.for_reply(sequence, token, places)
        if sequence.seen % (1 + sequence.seen // TOKENS_PER_STEP):
            return self.lexical.for_reply(sequence, token, places)
        attended = self._attended_span(sequence, index, places)
        return attended or self.lexical.for_reply(sequence, token, places)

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
        search = AttentionSearch(
            sequence.index,
            asking,
            queries=read(ids),
            matches=TokenMatches(text, ids, self.span_length, self.lexical.simhash),
            usable=usable,
            length=self.span_length,
        )
        return search.best(count)

    def _with_question(
        self, found: list[Found], sequence: Sequence, prompt: np.ndarray, places: int
    ) -> list[int]:
        """Return the spans' starts, and that of a question which is far from the prompt's end.

        Such a question has been evicted too, and the reply needs it. If it has found the best span
        it comes first. Otherwise it takes the last place, which a reply may give to another span.
        """
        starts = [span.start for span in found]
        recent_start = self.question_start(prompt) - self.num_recent
        early = [span for span in found if span.asked_at < recent_start]
        if not early or places < 2 or early[0].asked_at < sequence.pinned:
            return starts
        question = max(early[0].asked_at - self.span_length // 2, sequence.num_leading)
        is_chosen = any(abs(start - question) <= self.span_length // 4 for start in starts)
        if is_chosen or not has_id(prompt[question : question + self.span_length]).all():
            return starts
        starts.insert(0 if early[0] is found[0] else places - 1, question)
        return starts

    def _attended_span(self, sequence: Sequence, index: KeyIndex, places: int) -> Spans:
        """Return a span for the spot that the reply's last token looks at, if that is not back."""
        end = sequence.seen - self.num_recent
        if end - sequence.num_leading < self.span_length:
            return {}
        attention = attention_to(index, index.newest_queries[-1])
        missed = attention[:end].copy()
        missed[: sequence.num_leading] = 0
        for start, stop in sequence.recalled_ranges(self.span_length):
            missed[start : stop - LOOKAHEAD] = 0
        spot = int(missed.argmax())
        ids = sequence.ids.array
        follows_lead = np.array_equal(ids[spot - LEAD : spot], ids[-LEAD:])
        least = LEAST_ATTENTION_AFTER_LEAD if follows_lead else LEAST_ATTENTION
        if missed[max(spot - SPOT, 0) : spot + SPOT + 1].sum() < least:
            return {}

        start = max(spot - self.span_length // 4, sequence.num_leading)
        start = min(start, sequence.seen - self.span_length)
        if start in sequence.recalled:
            return {}
        if not has_id(ids[start : start + self.span_length]).all():
            return {}
        drawn = [attention[old : old + self.span_length].sum() for old in sequence.recalled]
        return {place_to_fill(drawn, places): start}
