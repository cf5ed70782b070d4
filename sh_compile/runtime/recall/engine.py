"""An engine whose caches keep their token ids, and so can read any of their text again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...layout import Layout
from ..backend import Array, Runner
from ..cache import Cache, Weights
from ..embeddings import InputEmbeddings
from ..engine import Bounds, Engine
from ..row import NO_IDS, Row, shared_length
from .choices import Chooser
from .restarts import Restarts
from .rewind import rewind
from .simhash import SimHashTable
from .spans import Spans, lifetime, put_back


class RecallEngine(Engine):
    def __init__(
        self,
        simhash: SimHashTable,
        runner: Runner,
        layout: Layout,
        weights: Weights,
        bounds: Bounds,
        unsharded: Layout | None = None,
        missed_changes: Callable[[], int] = int,
    ) -> None:
        super().__init__(runner, layout, weights, bounds, unsharded, missed_changes)
        assert layout.recall is not None
        budget = round(self.unsharded.mean_budget)
        self.simhash = simhash
        self.chooser = Chooser(layout.recall, simhash, budget)
        self.restarts = Restarts.of(bounds.longest, budget, simhash.message_ends)
        self.most_pinned = min(self.most_pinned, self.restarts.most_pinned)
        self.lifetime = lifetime(self.unsharded)
        # Up to this many tokens, the heads that take spans have lost nothing.
        self.full_at = min(filter(layout.recalls_into, self.budgets), default=None)

    def check_length(self, tokens: int) -> None:
        """There is no limit."""

    def check_prompts(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Any will do, since a row can go back."""

    def pin(self, cache: Cache, pins: Sequence[int]) -> None:
        """Only ``generate`` changes a pin, and it has the text to read again."""
        self.check_pins(pins)
        for number, (row, pin) in enumerate(zip(cache.rows, pins, strict=True)):
            if pin != row.pinned:
                cache.set_rows([number], [replace(row.emptied(), pinned=pin)])

    def fork(self, cache: Cache, sources: Sequence[int], prompts: Sequence[np.ndarray]) -> Cache:
        """Copies that go back share one checkpoint, which ``cache`` keeps for the next time."""
        least = cache.seen
        for source, prompt in zip(sources, prompts, strict=True):
            least[source] = min(least[source], self._divide(cache.rows[source], prompt)[0])
        if least != cache.seen:
            rewind(self, scout := cache.clone(), least)
            for number, row in enumerate(scout.rows):
                cache.note(number, checkpoint=row.checkpoint or cache.rows[number].checkpoint)
        return super().fork(cache, sources, prompts)

    def begin(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Go back to where each prompt departs, read up to its question, and recall for that."""
        kept, stops = zip(*map(self._divide, cache.rows, prompts), strict=True)
        rewind(self, cache, kept)
        self.read(cache, [p[a:b] for p, a, b in zip(prompts, kept, stops, strict=True)])

        def for_question(row: Row, prompt: np.ndarray) -> Spans:
            start = self.chooser.question_start(prompt)
            return self.chooser.for_question(row, prompt[start:], row.seen - start)

        self._search(cache, prompts, for_question)

    def recall(self, cache: Cache, queries: Sequence[np.ndarray]) -> None:
        """Bring back what each row's query calls for. An empty query leaves its row alone."""
        self._search(cache, queries, self.chooser.for_question)

    def follow(self, cache: Cache, written: Sequence[np.ndarray]) -> None:
        def for_reply(row: Row, tokens: np.ndarray) -> Spans:
            fading = self.lifetime is not None and row.position % self.lifetime == 0
            again = dict(enumerate(row.recalled)) if fading else {}
            return again | dict(self.chooser.for_reply(row, tokens))

        self._search(cache, written, for_reply)

    def _divide(self, row: Row, prompt: np.ndarray) -> tuple[int, int]:
        """How many of its tokens a row keeps, and how many of the prompt's come before recall."""
        shared = shared_length(row.text, prompt)
        read = shared if shared == row.seen < len(prompt) else 0  # if the prompt only adds to it
        # Nothing may take a token's slot before the budget is full.
        full = min(self.full_at or 0, self.restarts.longest, len(prompt) - 1)
        stop = max(self.chooser.question_start(prompt), read, full)
        return min(shared, stop), stop

    def _search(
        self,
        cache: Cache,
        queries: Sequence[np.ndarray],
        choose: Callable[[Row, np.ndarray], Spans],
    ) -> None:
        rows = enumerate(zip(cache.rows, queries, strict=True))
        wanted = {
            n: choose(row, query) for n, (row, query) in rows if len(query) and self._is_full(row)
        }
        put_back(self, cache, wanted)

    def _is_full(self, row: Row) -> bool:
        return self.full_at is not None and (row.taken >= self.full_at or row.skipped > 0)

    def _own(self, cache: Cache) -> Cache:
        cache.rewind = functools.partial(rewind, self)
        return cache

    def _held(self, row: Row, slots: int) -> int:
        for_spans = self.layout.recalls_into(slots)
        return row.lead + self.chooser.recall.slots if for_spans else row.pinned

    def _check_positions(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        """None can pass the limit."""

    def _prefill(
        self,
        cache: Cache,
        tokens: list[np.ndarray],
        mask: np.ndarray,
        keep: int,
        vectors: InputEmbeddings,
    ) -> Array:
        return super()._prefill(cache, self._skip(cache, tokens, keep), mask, keep, vectors)

    def _ahead(self, cache: Cache, prompt: np.ndarray) -> np.ndarray:
        _, stop = self._divide(cache.rows[0], prompt)
        with cache.updating(), self.runner.running():
            return self._skip(cache, [prompt[cache.seen[0] : stop]], keep=1)[0]

    def _skip(self, cache: Cache, tokens: list[np.ndarray], keep: int) -> list[np.ndarray]:
        """A restart forgets the state, so tokens before one need reading only for their logits."""
        restarting = []
        tokens = list(tokens)
        for number, row in enumerate(cache.rows if keep else ()):
            up_to_wanted = tokens[number][: max(len(tokens[number]) - keep + 1, 0)]
            if (count := self.restarts.last(row, up_to_wanted)) is not None:
                unread, tokens[number] = np.split(tokens[number], [count])
                cache.note(number, **vars(row.after(unread)))
                restarting.append(number)
        self._restart(cache, restarting)
        return tokens

    def _make_room(self, cache: Cache, tokens: list[np.ndarray]) -> list[int]:
        coming = [ids[: self.longest_step] for ids in tokens]
        rooms = map(self.restarts.room, cache.rows, coming)
        self._restart(cache, [n for n, room in enumerate(rooms) if not room and len(coming[n])])
        rooms = map(self.restarts.room, cache.rows, coming)
        return list(map(min, rooms, super()._make_room(cache, tokens)))

    def _restart(self, cache: Cache, numbers: list[int]) -> None:
        """Read the first and the newest tokens from position 0, and then what had been recalled."""
        if not (rows := {number: cache.rows[number] for number in numbers}):
            return
        texts = [NO_IDS] * cache.batch_size
        for number, row in rows.items():
            texts[number] = np.delete(row.text, slice(row.lead, self.restarts.resume(row.text)))
        emptied = [replace(r, position=0, skipped=r.seen, recalled=()) for r in rows.values()]
        cache.set_rows(numbers, emptied)
        self.pass_over(cache, texts, Row.reread)
        put_back(self, cache, {n: dict(enumerate(row.recalled)) for n, row in rows.items()})
