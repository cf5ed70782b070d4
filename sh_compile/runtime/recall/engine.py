"""An engine whose caches keep their token ids, and so can read any of their text again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...layout import SINKS, Layout
from ..backend import Array, Runner
from ..cache import Cache, Weights
from ..engine import Bounds, Engine
from ..row import NO_IDS, Row, shared_length
from .choices import Chooser
from .lexicon import Lexicon
from .restarts import Restarts

# Positions between recalled spans and the next token. Nearer, they mingle with the newest tokens.
GAP = 384


class RecallEngine(Engine):
    def __init__(
        self, lexicon: Lexicon, runner: Runner, layout: Layout, weights: Weights, bounds: Bounds,
        unsharded: Layout | None = None, missed_changes: Callable[[], int] = int,
    ) -> None:  # fmt: skip
        super().__init__(runner, layout, weights, bounds, unsharded, missed_changes)
        assert layout.recall is not None
        self.lexicon, self.span, self.restarts = lexicon, layout.recall.span, None
        self.mean_budget = round((unsharded or layout).mean_budget)
        # Up to this many tokens, the heads that take spans have lost nothing.
        self.full_at = min(filter(layout.recalls_into, self.budgets), default=None)
        self.chooser = Chooser(layout.recall, lexicon, self.mean_budget)
        windows = (layout.stores[g.store].window for g in layout.groups if not g.ring)
        self.gap = min(
            [GAP, *((window - layout.recall.slots) // 4 for window in windows if window)]
        )
        if bounds.longest is not None:
            self.restarts = Restarts.of(bounds.longest, self.mean_budget, lexicon.message_ends)
            most = self.restarts.most_pinned
            self.most_pinned = most if self.most_pinned is None else min(self.most_pinned, most)

    # Recall

    def recall(self, cache: Cache, queries: Sequence[np.ndarray]) -> None:
        """Bring back what each row's query calls for. An empty query leaves its row alone."""
        rows = enumerate(zip(cache.rows, queries, strict=True))
        asking = [(n, row, query) for n, (row, query) in rows if len(query) and self._forgets(row)]
        self._put_back(
            cache, {n: self.chooser.for_question(row, query) for n, row, query in asking}
        )

    def begin(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Go back to where each prompt departs, read up to its question, and recall for that."""
        kept, before, questions = zip(*map(self._divide, cache.rows, prompts), strict=True)
        self.rewind(cache, kept)
        self.read(cache, before)
        self.recall(cache, questions)

    def follow(self, cache: Cache, written: Sequence[np.ndarray]) -> None:
        rows = enumerate(zip(cache.rows, written, strict=True))
        writing = [(n, row, new) for n, (row, new) in rows if len(new) and self._forgets(row)]
        self._put_back(cache, {n: self.chooser.for_reply(row, new) for n, row, new in writing})

    def _divide(self, row: Row, prompt: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        """How many of its tokens a row keeps, those to read before recall, and the question."""
        shared = shared_length(row.text, prompt)
        read = shared if shared == row.seen < len(prompt) else 0  # if the prompt only adds to it
        asks = self.chooser.question_start(prompt, read)
        # Nothing may take a token's slot before the budget is full.
        full = min(filter(None, [self.full_at, self.bounds.longest]), default=0)
        recalls = max(asks, read, min(full, len(prompt) - 1))
        return min(shared, recalls), prompt[shared:recalls], prompt[asks:]

    def _forgets(self, row: Row) -> bool:
        return self.full_at is not None and (row.taken >= self.full_at or row.skipped > 0)

    def _held(self, row: Row, slots: int) -> int:
        has_spans = row.recalled and self.layout.recalls_into(slots)
        return row.lead + len(row.recalled) * self.span if has_spans else row.pinned

    def _put_back(self, cache: Cache, wanted: Mapping[int, Mapping[int, int]]) -> None:
        """Read some rows' spans into their slots."""
        if not (wanted := {number: spans for number, spans in wanted.items() if spans}):
            return
        order = {number: sorted(spans, key=spans.__getitem__) for number, spans in wanted.items()}
        starts = [(cache.rows[n], sorted(spans.values())) for n, spans in wanted.items()]
        with cache.updating(), self.runner.running():
            scratch = self._read_apart(starts, min(cache.batch_size, 2))
            for source, (number, places) in enumerate(order.items()):
                row = cache.rows[number]
                slots = (
                    row.lead + self.span * np.array(places)[:, None] + np.arange(self.span)
                ).ravel()
                index, read = self.device.array(slots), slice(SINKS, SINKS + len(slots))
                for group in self.layout.groups:
                    complete = row.taken < group.slots and not row.skipped
                    if self.layout.recalls_into(group.slots) and not (group.ring or complete):
                        for t in group.tensors:
                            cache.state[t.name][number][:, index] = scratch.state[t.name][source][
                                :, read
                            ]
                back = dict(enumerate(row.recalled)) | dict(wanted[number])
                cache.note(number, recalled=tuple(back[place] for place in range(len(back))))

    def _read_apart(self, spans: Sequence[tuple[Row, list[int]]], least_rows: int) -> Cache:
        """A small cache in which each row's spans have seen only its first tokens and each other.

        Read against the evicted cache, they would not be found again. They stand shortly before the
        row's next token, where every position scheme and sliding window can reach them.
        """
        texts = [
            np.concatenate([row.text[s : s + self.span] for s in starts]) for row, starts in spans
        ]
        idle = [NO_IDS] * max(least_rows - len(spans), 0)  # a single row would be compiled apart
        size = len(spans) + len(idle), SINKS + max(map(len, texts))
        scratch = Cache(self.layout, self.weights, self.device, *size)
        at = [
            max(row.position - self.gap - len(ids), SINKS)
            for (row, _), ids in zip(spans, texts, strict=True)
        ]
        sinks = [row.text[:SINKS] for row, _ in spans]
        if any(group.ring for group in self.layout.groups):  # a ring can hold no gap
            scratch.set_rows(range(len(at)), [Row(position=p - SINKS) for p in at])
            texts = list(map(np.concatenate, zip(sinks, texts, strict=True)))
        else:
            self._pass_over(scratch, sinks + idle, Row.after)
            for number, position in enumerate(at):
                scratch.skip_to(number, position)
        self._pass_over(scratch, texts + idle, Row.after)
        return scratch

    # Going back

    def check_prompts(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Any will do."""

    def rewind(self, cache: Cache, lengths: Sequence[int]) -> None:
        """Make each row that is longer what reading so many of its tokens alone makes it.

        Each then keeps a checkpoint from a little earlier, from which it can go back again.
        """
        going = {n: row for n, row in enumerate(cache.rows) if lengths[n] < row.seen}
        if not going:
            return
        with cache.updating():
            for number, row in going.items():
                if row.checkpoint is not None and row.checkpoint.seen[0] <= lengths[number]:
                    cache.copy_rows([number], row.checkpoint, [0])
                    cache.note(number, checkpoint=row.checkpoint, pinned=row.pinned)
                else:
                    cache.set_rows([number], [row.emptied()])
            texts = [going[n].text if n in going else NO_IDS for n in range(cache.batch_size)]
            marks = [max(n - self.mean_budget // 2, 0) for n in lengths]
            before = cache.seen
            self.read(cache, [t[a:b] for t, a, b in zip(texts, before, marks, strict=True)])
            for number in (n for n in going if marks[n] > before[n]):
                cache.note(number, checkpoint=None)
                cache.note(number, checkpoint=cache.select_rows([number]))
            self.read(cache, [t[a:b] for t, a, b in zip(texts, cache.seen, lengths, strict=True)])

    def _own(self, cache: Cache) -> Cache:
        cache.rewind = self.rewind
        return cache

    # Past the position limit

    def check_length(self, tokens: int) -> None:
        """There is no limit."""

    def _check_positions(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        """None can pass the limit."""

    def _prefill(
        self, cache: Cache, tokens: list[np.ndarray], mask: np.ndarray, keep: int
    ) -> Array:
        """A restart forgets the state, so tokens before one need reading only for their logits."""
        restarting, tokens = [], list(tokens)
        for number, row in enumerate(cache.rows if keep and self.restarts else ()):
            assert self.restarts is not None
            text = np.concatenate(
                [row.text, tokens[number][: max(len(tokens[number]) - keep + 1, 0)]]
            )
            if (at := self.restarts.last(text, row.skipped, row.seen, row.lead)) is not None:
                unread, tokens[number] = np.split(tokens[number], [at - row.seen])
                cache.note(number, **vars(row.after(unread)))
                restarting.append(number)
        self._restart(cache, restarting)
        return super()._prefill(cache, tokens, mask, keep)

    def _make_room(self, cache: Cache, tokens: list[np.ndarray]) -> list[int]:
        if (restarts := self.restarts) is None:
            return super()._make_room(cache, tokens)

        def rooms() -> list[int]:
            coming = (
                np.append(r.text[-1:] if r.seen else -1, ids[: self.longest_step])
                for r, ids in zip(cache.rows, tokens, strict=True)
            )
            return [
                restarts.room(row.position, ids)
                for row, ids in zip(cache.rows, coming, strict=True)
            ]

        left = rooms()
        if due := [n for n, room in enumerate(left) if not room and len(tokens[n])]:
            self._restart(cache, due)
            left = rooms()
        return list(map(min, left, super()._make_room(cache, tokens)))

    def _restart(self, cache: Cache, numbers: list[int]) -> None:
        """Read the first and the newest tokens from position 0, and then what had been recalled."""
        if not numbers:
            return
        assert self.restarts is not None
        rows, texts = {n: cache.rows[n] for n in numbers}, [NO_IDS] * cache.batch_size
        for n, row in rows.items():
            texts[n] = np.delete(row.text, slice(row.lead, self.restarts.resume(row.text)))
        cache.set_rows(
            numbers, [replace(r, position=0, skipped=r.seen, recalled=()) for r in rows.values()]
        )
        self._pass_over(cache, texts, Row.reread)
        self._put_back(cache, {n: dict(enumerate(row.recalled)) for n, row in rows.items()})
