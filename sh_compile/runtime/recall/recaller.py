"""The part of an engine that recalls: it decides when to search, loads spans, and restarts.

To *recall* is to prefill *spans*, short runs of evicted text, again. A sequence has a few *places*
for spans among its slots, and fewer if many of its first tokens are *pinned* against eviction. A
*restart* (``restarts.py``) begins a sequence's positions anew at the model's limit.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...layout.reserved_slots import USUAL_SPANS
from ..cache import Cache
from ..executor import Executor
from ..sequence import Sequence
from ..tokens import NO_TOKENS
from .restarts import Restarts
from .retriever import Retriever, Spans
from .scratch import read_queries
from .spans import load_spans, span_lifetime


class Recaller:
    """Brings the spans that a ``Retriever`` chooses back into a cache, within its budget."""

    def __init__(self, executor: Executor, retriever: Retriever, longest: int | None) -> None:
        """``longest`` is the number of positions that the model has, if it states one."""
        layout = executor.unsharded
        assert layout.recall is not None
        self.executor = executor
        self.retriever = retriever
        self.restarts = Restarts.of(longest, round(layout.mean_budget), retriever.message_ends)
        self._places_beside = functools.cache(layout.spans_beside)
        self._span_lifetime = span_lifetime(layout)
        # Up to so many tokens, the heads that take spans have evicted nothing. None if none does.
        self._smallest_budget = min(filter(layout.recalls_into, layout.budgets), default=None)

    @functools.cached_property
    def most_pinned(self) -> int:
        """The longest pin that leaves a sequence its restarts, and the usual number of spans."""
        layout = self.executor.unsharded
        most = min(layout.most_pinned, self.restarts.most_pinned)
        while layout.spans_beside(most) < min(layout.spans_beside(0), USUAL_SPANS):
            most -= 1
        return most

    # Bringing spans back.

    def recall_point(self, sequence: Sequence, prompt: np.ndarray) -> int:
        """Return how many of a prompt's tokens must be prefilled before spans are recalled for it.

        That is all of them if nothing can have been lost. ``sequence`` is a prefix of the prompt.
        """
        if self._smallest_budget is None:
            return len(prompt)
        restarts = self.restarts
        if len(prompt) <= min(self._smallest_budget, restarts.earliest, restarts.longest):
            return len(prompt)
        # The question follows the spans. But no span may take a slot before the budget is full.
        full = min(self._smallest_budget, restarts.longest, len(prompt) - 1)
        return max(self.retriever.question_start(prompt), sequence.seen, full)

    def recall_for_prompts(self, cache: Cache, prompts: Mapping[int, np.ndarray]) -> None:
        """Bring back what the question in each of these rows' prompts calls for."""
        spans = {}
        for row, prompt in prompts.items():
            sequence = cache.sequences[row]
            if self._can_recall(sequence):
                read = functools.partial(read_queries, self.executor, cache, sequence)
                places = self._places(sequence)
                spans[row] = self.retriever.for_prompt(sequence, prompt, places, read)
        load_spans(self.executor, cache, spans)

    def recall_for_queries(self, cache: Cache, queries: list[np.ndarray]) -> None:
        """Bring back what each row's query calls for. An empty query leaves its row alone."""
        spans = {}
        for row, (sequence, query) in enumerate(zip(cache.sequences, queries, strict=True)):
            if len(query) and self._can_recall(sequence):
                read = functools.partial(read_queries, self.executor, cache, sequence)
                spans[row] = self.retriever.for_query(sequence, query, self._places(sequence), read)
        load_spans(self.executor, cache, spans)

    def recall_for_replies(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        """Bring back what the replies call for. ``tokens`` has each row's next token, or none."""
        spans = {}
        for row, (sequence, token) in enumerate(zip(cache.sequences, tokens, strict=True)):
            if len(token):
                spans[row] = self.spans_for_reply(sequence, int(token[0]))
        load_spans(self.executor, cache, spans)

    def spans_for_reply(self, sequence: Sequence, token: int) -> Spans:
        """Return the spans that must be loaded before a reply's next token. Usually none."""
        if not self._can_recall(sequence):
            return {}
        new = self.retriever.for_reply(sequence, token, self._places(sequence))
        return {**self._expiring_spans(sequence), **new}

    def _places(self, sequence: Sequence) -> int:
        return self._places_beside(sequence.pinned)

    def _can_recall(self, sequence: Sequence) -> bool:
        """Whether a sequence may have lost tokens, and has room to bring some back."""
        if self._smallest_budget is None or not self._places(sequence):
            return False
        return sequence.num_cached >= self._smallest_budget or sequence.skipped > 0

    def _expiring_spans(self, sequence: Sequence) -> Spans:
        """Return a sequence's spans if they must be loaded again, to stay in a sliding window."""
        if self._span_lifetime is None or sequence.position % self._span_lifetime:
            return {}
        return dict(enumerate(sequence.recalled))

    # Restarting at the position limit.

    def restart_where_due(self, cache: Cache, coming: Mapping[int, np.ndarray]) -> dict[int, int]:
        """Restart each row that has no room for a token. ``coming`` maps rows to their next tokens.

        Returns how many tokens each of these rows may then take before its next restart.
        """

        def rooms() -> dict[int, int]:
            return {
                row: self.restarts.room(cache.sequences[row], tokens[: self.executor.longest_step])
                for row, tokens in coming.items()
            }

        self._restart(cache, [row for row, room in rooms().items() if room == 0])
        return rooms()

    def skip_to_last_restart(
        self, cache: Cache, tokens: list[np.ndarray], keep: int
    ) -> list[np.ndarray]:
        """Take in each row's tokens up to its last restart among them, without running the model.

        A restart drops the cache, so earlier tokens matter only for their own logits. The last
        ``keep`` tokens' logits are wanted, so these are never skipped. Returns the tokens left.
        """
        if self.executor.layout.index is not None:  # which needs every token's keys
            return tokens
        remainders = list(tokens)
        restarting = []
        for row, sequence in enumerate(cache.sequences):
            if not self.restarts.can_restart(sequence, tokens[row]):
                continue
            up_to_first_wanted = tokens[row][: max(len(tokens[row]) - keep + 1, 0)]
            count = self.restarts.last_restart(sequence, up_to_first_wanted)
            if count is not None:
                cache.set_sequence(row, sequence.extended(tokens[row][:count]))
                remainders[row] = tokens[row][count:]
                restarting.append(row)
        self._restart(cache, restarting)
        return remainders

    def _restart(self, cache: Cache, rows: list[int]) -> None:
        """Prefill these rows' leading and newest tokens from position 0, and then their spans."""
        if not rows:
            return
        texts = [NO_TOKENS] * cache.batch_size
        for row in rows:
            sequence = cache.sequences[row]
            ids = sequence.ids.array
            skipped = slice(sequence.num_leading, self.restarts.newest_start(ids))
            texts[row] = np.delete(ids, skipped)
            cache.clear_row(row, replace(sequence, position=0, skipped=sequence.seen))
        self.executor.write(cache, texts, Sequence.refilled)
        spans = {row: dict(enumerate(cache.sequences[row].recalled)) for row in rows}
        load_spans(self.executor, cache, spans)
