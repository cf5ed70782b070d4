"""The loop that feeds tokens to a back end: the same for prefill and decode, torch and ONNX."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..files import PathLike
from ..layout import Layout, StepInputs, dtype_name
from ..report import Limit
from . import schedule
from .backend import Array, Job, Runner
from .cache import Cache, Weights
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .row import Row

Advance = Callable[[Row, np.ndarray], Row]  # what a step's tokens make of a row


class Bounds(NamedTuple):
    """What a model can take."""

    vocab_size: int
    limit: Limit | None = None
    context_length: int | None = None  # past it we warn, once

    @property
    def longest(self) -> int | None:
        """The length up to which the model is trained and the graph holds, if there is one."""
        lengths = self.context_length, self.limit.tokens if self.limit else None
        return min(filter(None, lengths), default=None)

    def check_ids(self, ids: np.ndarray) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise ValueError(
                f"token id {int(outside[0])} is outside the vocabulary (0 to {self.vocab_size - 1})"
            )

    def check(self, tokens: int) -> None:
        if (limit := self.limit) is not None and tokens > limit.tokens:
            raise ValueError(
                f"the sequence would reach {tokens} tokens, but this model's position limit is "
                f"{limit.tokens}: {limit.reason}"
            )


class Engine:
    def __init__(
        self,
        runner: Runner,
        layout: Layout,
        weights: Weights,
        bounds: Bounds,
        unsharded: Layout | None = None,
        missed_changes: Callable[[], int] = int,
    ) -> None:
        """All ranks must take the same steps, so those are cut by the ``unsharded`` layout.

        ``missed_changes`` counts the changes to the model that the graph does not follow.
        """
        self.runner = runner
        self.layout = layout
        self.weights = weights
        self.bounds = bounds
        self.device = runner.device
        self.unsharded = unsharded or layout
        self.budgets = self.unsharded.budgets
        self.most_pinned = self.unsharded.most_pinned
        self.longest_step = min(runner.longest_step, self.unsharded.longest_step)
        self._missed_changes = missed_changes
        self._warned = False

    def new_cache(self, rows: int) -> Cache:
        return self._own(Cache(self.layout, self.weights, self.device, rows))

    def load_cache(self, path: PathLike) -> Cache:
        return self._own(Cache.load(path, self.layout, self.weights, self.device))

    def check_cache(self, cache: object, rows: int | None = None) -> Cache:
        if not isinstance(cache, Cache):
            raise ValueError(
                f"cache must come from lm.new_cache(), not be a {type(cache).__name__}"
            )
        cache.check_fits(self.layout, self.weights, self.device)
        if rows not in (None, cache.batch_size):
            raise ValueError(f"the cache has {cache.batch_size} rows, but input_ids has {rows}")
        return cache if cache.rewind else self._own(cache)

    def check_model(self) -> None:
        if self._missed_changes():
            raise ValueError(
                "a weight or layer of the model has been replaced, or something that transform "
                "had to copy has changed: transform it again"
            )

    def check_is_decoder(self) -> None:
        """For the hosts that only continue a text."""
        if self.runner.optional_io.sources:
            raise ValueError(
                "this is an encoder-decoder: open it with sh_compile.load, and call its generate"
            )

    def check_length(self, tokens: int) -> None:
        self.bounds.check(tokens)

    def check_pins(self, pins: Sequence[int]) -> None:
        if max(pins) > self.most_pinned:
            raise ValueError(
                f"cannot pin {max(pins)} tokens: this model can spare {self.most_pinned} slots for "
                "them. Pin fewer, or raise the budget."
            )
        if any(pins) and not self.runner.holds_slots:
            raise ValueError("this folder was exported by a release without pins: export it again")
        if any(pins) and not self.budgets:
            warnings.warn(
                "every layer of this model has a sliding window, which will pass the pinned tokens",
                stacklevel=2,
            )

    def pin(self, cache: Cache, pins: Sequence[int]) -> None:
        """Keep each row's first so many tokens as they are."""
        self.check_pins(pins)
        for row, pin in zip(cache.rows, pins, strict=True):
            if pin != row.pinned and row.seen > min(self.budgets, default=row.seen):
                raise ValueError(
                    f"cannot change the pin from {row.pinned} to {pin}: this cache has evicted "
                    "tokens already. Give the pin to lm.new_cache."
                )
        for number, pin in enumerate(pins):
            cache.note(number, pinned=pin)

    def cache_for(
        self, given: Cache | None, prompts: Sequence[np.ndarray], apart: bool = False
    ) -> Cache:
        """A row for each prompt. A cache that goes on in several ways is copied, and stays."""
        if given is None:
            return self.new_cache(len(prompts))
        if given.batch_size == 1 < len(prompts) and given.seen[0]:
            return self.fork(given, [0] * len(prompts), prompts)
        self.check_cache(given, len(prompts))
        return self.fork(given, range(len(prompts)), prompts) if apart else given

    def fork(self, cache: Cache, sources: Sequence[int], prompts: Sequence[np.ndarray]) -> Cache:
        """A new cache whose row i is a copy of ``sources[i]``, to go on to ``prompts[i]``."""
        return cache.select_rows(sources)

    def check_prompts(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Raise unless each row can go on to its prompt, which is its whole text."""
        for number, (row, prompt) in enumerate(zip(cache.rows, prompts, strict=True)):
            if not row.begins(prompt):
                raise ValueError(
                    f"the history of row {number} does not extend the {row.seen} tokens that the "
                    "cache has seen: give the whole history. To edit or shorten it, transform "
                    "with recall=True, or use a new cache."
                )

    def read_ahead(self, cache: Cache, prompt: np.ndarray) -> bool:
        """Take one step towards a prompt that extends a cache's only row, if ``begin`` can wait.

        A host can so do other work between the steps, and the reply stays the same.
        """
        coming = self._ahead(cache, prompt)
        room = self.room(cache.rows[0])
        if is_far := len(coming) > room:
            self.read(cache, [coming[:room]])
        return is_far

    def begin(self, cache: Cache, prompts: Sequence[np.ndarray]) -> None:
        """Get ready to write after checked prompts. What is left of them is the caller's to feed.

        A row that has seen all of its prompt has the logits of its last token.
        """
        for number, (row, prompt) in enumerate(zip(cache.rows, prompts, strict=True)):
            if row.seen == len(prompt) and row.logits is None:
                cache.set_rows([number], [row.emptied()])

    def follow(self, cache: Cache, written: Sequence[np.ndarray]) -> None:
        """Called with what each row has just written, before that is fed."""

    def read(
        self, cache: Cache, texts: Sequence[np.ndarray], vectors: InputEmbeddings = NO_EMBEDDINGS
    ) -> None:
        """Add each row's tokens, of which there may be none, and drop the logits."""
        if any(map(len, texts)):
            padded = _padded(texts, 2, filler=-1)
            self.feed(cache, padded, padded >= 0, keep=1, vectors=vectors)

    def next_logits(self, cache: Cache, texts: Sequence[np.ndarray]) -> Array:
        """The same, with the logits that follow: [B, vocabulary], and zeros for an empty text."""
        padded = _padded(texts, 1, filler=-1)
        return self.feed(cache, padded, padded >= 0, keep=1)[:, 0]

    def pass_over(
        self, cache: Cache, tokens: list[np.ndarray], advance: Advance = Row.after
    ) -> None:
        """Put tokens into the state by the schedule alone, as recall must."""
        while any(map(len, tokens)):
            taken, tokens = _split(tokens, list(map(self.room, cache.rows)))
            shape = _padded(taken, min(2, self.longest_step)).shape
            self._step(cache, taken, np.zeros(shape, bool), advance)

    def room(self, row: Row) -> int:
        """How many tokens a row's next step may take."""
        rooms = (schedule.room(row.taken, budget, self.layout.chunk) for budget in self.budgets)
        return min([self.longest_step, *rooms])

    def feed(
        self,
        cache: Cache,
        tokens: ArrayLike,
        mask: ArrayLike,
        keep: int,
        vectors: InputEmbeddings = NO_EMBEDDINGS,
    ) -> Array:
        """Add checked tokens [B, T] to a cache, and return their logits, with zeros for padding.

        With ``keep``, only those of each row's last so many real tokens. Some tokens may be the
        names of ``vectors``.
        """
        self.check_model()
        tokens = np.asarray(tokens)
        mask = np.asarray(mask)
        real = [ids[shown] for ids, shown in zip(tokens, mask, strict=True)]
        self._check_positions(cache, real)

        with cache.updating(), self.runner.running():
            if tokens.shape[1] == 1 and mask.all():  # decode, with less work for the host
                self._make_room(cache, real)
                return self.device.array(self._step(cache, real, mask, vectors=vectors)[:, None])
            return self._prefill(cache, real, mask, keep, vectors)

    def _own(self, cache: Cache) -> Cache:
        return cache

    def _ahead(self, cache: Cache, prompt: np.ndarray) -> np.ndarray:
        return prompt[cache.seen[0] :]

    def _check_positions(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        longest = max(row.position + len(ids) for row, ids in zip(cache.rows, tokens, strict=True))
        self.check_length(longest)
        self._warn_past_context(longest)

    def _make_room(self, cache: Cache, tokens: list[np.ndarray]) -> list[int]:
        """How many of each row's coming tokens the next step may take; at least one."""
        return list(map(self.room, cache.rows))

    def _held(self, row: Row, slots: int) -> int:
        """How many first slots a head with this budget must not free or change."""
        return row.pinned

    def _prefill(
        self,
        cache: Cache,
        tokens: list[np.ndarray],
        mask: np.ndarray,
        keep: int,
        vectors: InputEmbeddings,
    ) -> Array:
        """Take as many of each row's real tokens as there is room for, until none is left."""
        logits = None
        width = min(keep, mask.shape[1]) or mask.shape[1]
        # For each token, the column that its logits go to; negative if there is none.
        if keep:
            columns = [np.arange(width - len(ids), width) for ids in tokens]
        else:
            columns = list(map(np.flatnonzero, mask))
        while logits is None or any(map(len, tokens)):
            rooms = self._make_room(cache, tokens)
            taken, tokens = _split(tokens, rooms)
            places, columns = _split(columns, rooms)
            # A lone last token of a prompt is padded, so that it needs no graph of its own.
            targets = _padded(places, min(2, mask.shape[1], self.longest_step), filler=-1)
            picked = self._step(cache, taken, targets >= 0, vectors=vectors)
            if logits is None:
                shape = cache.batch_size, width, picked.shape[1]
                logits = self.device.empty(shape, dtype_name(picked.dtype))
                logits[...] = 0
            rows, offsets = np.nonzero(targets >= 0)
            logits[rows, targets[rows, offsets]] = picked[: len(rows)]
        return logits

    def _step(
        self,
        cache: Cache,
        tokens: list[np.ndarray],
        wanted: np.ndarray,
        advance: Advance = Row.after,
        vectors: InputEmbeddings = NO_EMBEDDINGS,
    ) -> Array:
        """Evict where it is due, write the tokens, and return the logits at ``wanted`` [B, T]."""
        rows, width = wanted.shape
        count = np.array(list(map(len, tokens)))
        if jobs := [job for row in np.flatnonzero(count) for job in self._due(cache, int(row))]:
            self.runner.evict(jobs)
        seen, start = np.array(list(zip(*((r.taken, r.position) for r in cache.rows), strict=True)))
        cache.reserve(max(int((seen + count).max()), width))
        pick = _padded([np.flatnonzero(wanted)], 2 if width > 1 else rows)[0]  # for fewer graphs
        inputs = StepInputs(_padded(tokens, width), seen, start, count, pick)
        if vectors.need_embeddings_step(inputs.tokens, cache.rows):
            logits = self._embeddings_step(cache, inputs, vectors)
        else:
            logits = self.runner.step(inputs, cache.state)
        cache.advance(map(advance, cache.rows, tokens))
        return logits

    def _embeddings_step(
        self, cache: Cache, inputs: StepInputs[np.ndarray], vectors: InputEmbeddings
    ) -> Array:
        optional_io = self.runner.optional_io
        inputs, extras, offsets = vectors.for_step(inputs, cache.rows, optional_io)
        results = self.runner.embeddings_step(
            inputs, cache.state, extras._replace(source=cache.sources())
        )
        cache.rows = tuple(replace(r, offset=n) for r, n in zip(cache.rows, offsets, strict=True))
        return results if vectors.wants_hidden else results[:, : -optional_io.hidden or None]

    def _due(self, cache: Cache, number: int) -> Iterator[Job]:
        row = cache.rows[number]
        layout = self.layout
        due = {slots for slots in layout.budgets if schedule.is_due(row.taken, slots, layout.chunk)}
        for index, group in enumerate(layout.groups if due else ()):
            if group.slots in due and not group.ring:
                arrays = [cache.state[t.name][number] for t in group.tensors]
                held = self._held(row, group.slots)
                yield Job(index, row.taken == group.slots, row.position, held, arrays)

    def _warn_past_context(self, tokens: int) -> None:
        trained = self.bounds.context_length
        if trained is not None and tokens > trained and not self._warned:
            self._warned = True
            warnings.warn(
                f"the sequence is longer than the {trained} positions that the model was trained "
                "for; quality may fall",
                stacklevel=2,
            )


def _split(rows: list[np.ndarray], at: list[int]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    pairs = list(zip(rows, at, strict=True))
    return [row[:n] for row, n in pairs], [row[n:] for row, n in pairs]


def _padded(rows: Sequence[np.ndarray], least: int, filler: int = 0) -> np.ndarray:
    result = np.full((len(rows), max(least, *map(len, rows))), filler, np.int64)
    for padded, row in zip(result, rows, strict=True):
        padded[: len(row)] = row
    return result
