"""The engine: it prepares a cache for prompts, prefills them, and decodes, on any back end.

    cache = engine.prepare(cache, prompts)      each row now holds a prefix of its prompt
    logits = engine.prefill(cache, prompts)     the rest of the prompts, with recall
    logits = engine.decode(cache, tokens)       one more token for each row, again and again

Both our scheduler and transformers' ``generate`` make these calls. ``feed`` is the model's plain
forward pass. Each call cuts its tokens into *steps*, or runs of the graph, for the ``Executor``.

The executor evicts, so that each KV head stays within its *budget* of slots, one for each token. A
row's *pin* is the number of its first tokens that are never evicted. *Recall* prefills *spans* of
evicted text again, and *restarts* a row from position 0 when it reaches the position limit.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from ..files import PathLike
from ..layout import Layout, dtype_name
from ..progress import prefilling
from . import reuse
from .bounds import Bounds
from .cache import Cache
from .cache_file import read_cache
from .device import Array
from .embeddings import NO_EMBEDDINGS, InputEmbeddings
from .executor import Executor, pad_rows, split_rows
from .limits import Limits
from .recall import Recaller, Retriever
from .rewind import rewind
from .runner import Runner
from .sequence import Sequence
from .step_costs import StepCosts
from .storage import KVStorage
from .tokens import NO_TOKENS
from .watch import NoWatch, Watch
from .weights import Weights


class Engine:
    """Runs one model with one cache layout. It keeps no state of a request, so threads share it."""

    def __init__(
        self,
        runner: Runner,
        layout: Layout,
        weights: Weights,
        bounds: Bounds,
        *,
        retriever: Retriever | None = None,
        unsharded: Layout | None = None,
        watch: Watch | None = None,
    ) -> None:
        """
        Args:
            retriever: Finds evicted text to bring back. Without one, the engine only evicts.
            unsharded: In a sharded model, the layout of all ranks' heads together.
            watch: Notices changes to the user's model, if the graph was captured from one.
        """
        self.runner = runner
        self.layout = layout
        self.weights = weights
        self.bounds = bounds
        self.device = runner.device
        self.unsharded = unsharded or layout
        self.budgets = self.unsharded.budgets
        self.executor = Executor(runner, layout, self.unsharded)
        self.recaller = None
        if retriever is not None:
            self.recaller = Recaller(self.executor, retriever, bounds.longest)
        self.watch: Watch = watch or NoWatch()
        self.limits = Limits(
            self.unsharded, bounds, self.recaller, supports_pins=runner.holds_slots
        )
        self.step_costs = StepCosts(is_timed=self.device.name == "cpu" and not runner.is_sharded)

    # Caches.

    def new_cache(self, rows: int, pins: list[int] | None = None) -> Cache:
        if pins is not None:
            self.limits.check_pins(pins)
        cache = self.check_cache(
            Cache(KVStorage.allocate(self.layout, self.device, rows), self.weights)
        )
        for row, pin in enumerate(pins or []):
            cache.update_sequence(row, pinned=pin)
        return cache

    def load_cache(self, path: PathLike) -> Cache:
        storage, sequences = read_cache(path, self.layout, self.weights, self.device)
        cache = Cache(storage, self.weights)
        cache.sequences = sequences
        return self.check_cache(cache)

    def check_cache(self, cache: object, rows: int | None = None) -> Cache:
        """Return a user's ``cache`` argument if this model can go on from it, and else raise."""
        if not isinstance(cache, Cache):
            raise ValueError(
                f"cache must come from lm.new_cache(), not be a {type(cache).__name__}"
            )
        cache.check_fits(self.layout, self.weights, self.device)
        if rows not in (None, cache.batch_size):
            raise ValueError(f"the cache has {cache.batch_size} rows, but input_ids has {rows}")
        cache.rewind = self.rewind
        if cache.layout.recall != self.layout.recall:
            cache.storage.layout = self.layout
        return cache

    def check_cache_for_prompts(self, cache: Cache, prompts: int) -> None:
        """Raise unless a cache has a row for each prompt, or one used row that serves them all."""
        self.check_cache(cache)
        if cache.batch_size > 1 or cache.seen == [0]:
            self.check_cache(cache, prompts)

    def rewind(self, cache: Cache, lengths: list[int]) -> None:
        """Shorten each row that is longer than ``lengths``, by prefilling its text again."""
        self.watch.check_step()
        rewind(cache, lengths, self.extend, margin=round(self.unsharded.mean_budget) // 2)

    # Generating.

    def prepare(
        self,
        cache: Cache | None,
        prompts: list[np.ndarray],
        *,
        pins: list[int] | None = None,
        copy: bool = False,
        min_new_tokens: int = 1,
    ) -> Cache:
        """Return a cache in which each row holds a prefix of its prompt, ready for ``prefill``.

        A prompt is a row's whole text. A row whose text departs from it goes back to that point.
        Whatever can be refused is refused before ``cache`` is touched.

        Args:
            cache: To go on from. If it has one used row and there are several prompts, the row is
                copied for each prompt, and ``cache`` stays as it is.
            pins: Each row's pin, if it is to change.
            copy: Leave ``cache`` as it is in any case.
            min_new_tokens: The length that each reply is certain to reach.
        """
        self.watch.check_step()
        if cache is None:
            cache = self.new_cache(len(prompts))
            copy = False
        self.check_cache_for_prompts(cache, len(prompts))
        is_shared = cache.batch_size < len(prompts)
        sources = [0] * len(prompts) if is_shared else list(range(len(prompts)))
        if pins is None:
            pins = [cache.sequences[source].pinned for source in sources]
        else:
            self.limits.check_pins(pins)
        for prompt, pin in zip(prompts, pins, strict=True):
            if not self._can_restart(Sequence(pinned=pin), prompt):
                self.bounds.check(len(prompt) + min_new_tokens - 1)  # the last is never fed

        if is_shared or copy:
            lengths = [
                self._reusable_length(cache.sequences[source], prompt)
                for source, prompt in zip(sources, prompts, strict=True)
            ]
            cache = reuse.fork(cache, sources, lengths, self.rewind)
        for row, (prompt, pin) in enumerate(zip(prompts, pins, strict=True)):
            reuse.set_pin(cache, row, pin, self.budgets)
            reuse.learn_missing_ids(cache, row, prompt)
        self.rewind(cache, list(map(self._reusable_length, cache.sequences, prompts)))
        return cache

    def recall_point(self, prompt: np.ndarray, pin: int) -> int:
        """Return how many of a prompt's tokens are prefilled before any span comes back for it.

        Up to there, a row's state follows from its tokens and its pin alone, so other prompts
        that begin alike may share it.
        """
        return self._recall_point(Sequence(pinned=pin), prompt)

    def prefill_chunk(self, cache: Cache, prompt: np.ndarray) -> bool:
        """Prefill one step of a prompt, unless it is the last. ``cache`` is prepared, with one row.

        Returns False once the rest must go through ``prefill``. A scheduler can so decode other
        requests between the chunks, and the result stays the same.
        """
        stop = self._recall_point(cache.sequences[0], prompt)
        with cache.updating(), self.runner.running():
            (pending,) = self._skip_to_last_restart(cache, [prompt[cache.seen[0] : stop]], keep=1)
        room = self.executor.room(cache.sequences[0])
        if len(pending) <= room:
            return False
        self.extend(cache, [pending[:room]])
        return True

    def prefill(
        self, cache: Cache, prompts: list[np.ndarray], embeddings: InputEmbeddings = NO_EMBEDDINGS
    ) -> Array:
        """Prefill what a prepared cache lacks of its prompts, and return [batch, vocabulary].

        With recall, the spans that a prompt's last tokens call for come back before those tokens.
        """
        if self.recaller is not None:
            stops = list(map(self._recall_point, cache.sequences, prompts))
            recalling = {row: p for row, p in enumerate(prompts) if stops[row] < len(p)}
            if recalling:  # the other rows go along up to their last tokens
                pending = zip(prompts, cache.seen, stops, strict=True)
                before = [prompt[:-1][seen:stop] for prompt, seen, stop in pending]
                self.extend(cache, before, embeddings)
                self.recaller.recall_for_prompts(cache, recalling)

        remainders = [prompt[seen:] for prompt, seen in zip(prompts, cache.seen, strict=True)]
        tokens = pad_rows(remainders, min_width=1, filler=-1)
        logits = self.feed(cache, tokens, tokens >= 0, keep=1, embeddings=embeddings)[:, 0]
        for row, remainder in enumerate(remainders):
            if not len(remainder):  # the row held its whole prompt already
                logits[row] = cache.sequences[row].last_logits
        return logits

    def decode(self, cache: Cache, tokens: list[int | None]) -> Array:
        """Add one token to each row, and return the logits that follow: [batch, vocabulary].

        A row whose token is None stays as it is, and its logits mean nothing.
        """
        rows = [NO_TOKENS if token is None else np.array([token]) for token in tokens]
        with self.decoding(cache, rows):
            return self._decode_step(cache, rows)

    @contextmanager
    def decoding(self, cache: Cache, tokens: list[np.ndarray]) -> Iterator[None]:
        """Check, recall and restart for each row's next token, or none. The block takes a step."""
        self.watch.check_step()
        self._check_positions(cache, tokens)
        with cache.updating(), self.runner.running():
            if self.recaller is not None:
                self.recaller.recall_for_replies(cache, tokens)
            self._restart_where_due(cache, tokens)
            yield

    def room(self, sequence: Sequence, coming: np.ndarray) -> int:
        """Return how many of the coming tokens one step may take; 0 if a restart must precede."""
        if self.recaller is not None and self._can_restart(sequence, coming):
            return min(self.executor.room(sequence), self.recaller.restarts.room(sequence, coming))
        return min(self.executor.room(sequence), self.limits.room(sequence.position))

    # The forward pass.

    def feed(
        self,
        cache: Cache,
        tokens: ArrayLike,
        mask: ArrayLike,
        keep: int,
        embeddings: InputEmbeddings = NO_EMBEDDINGS,
        *,
        with_hidden_states: bool = False,
    ) -> Array:
        """Add checked tokens [batch, tokens] to a cache, and return their logits. It never recalls.

        Args:
            mask: False for padding, whose logits are zero.
            keep: If not 0, only the logits of each row's last so many real tokens are returned.
            embeddings: What the content hashes among the tokens stand for.
            with_hidden_states: Let each token's last hidden state follow its logits.
        """
        self.watch.check_step()
        tokens = np.asarray(tokens)
        mask = np.asarray(mask)
        rows = [ids[is_real] for ids, is_real in zip(tokens, mask, strict=True)]
        self._check_positions(cache, rows)
        with cache.updating(), self.runner.running(), prefilling(max(map(len, rows))) as show_rest:
            if mask.shape[1] == 1 and mask.all() and not (embeddings.by_hash or with_hidden_states):
                self._restart_where_due(cache, rows)
                return self._decode_step(cache, rows)[:, None]

            rows = self._skip_to_last_restart(cache, rows, keep)
            width = min(keep, mask.shape[1]) or mask.shape[1]
            # For each token, the column of the result that its logits go to; negative for none.
            if keep:
                columns = [np.arange(width - len(row), width) for row in rows]
            else:
                columns = [np.flatnonzero(is_real) for is_real in mask]
            restartable = list(map(self._can_restart, cache.sequences, rows))
            result = None
            while result is None or any(len(row) for row in rows):
                rooms = self._make_room(cache, rows, restartable)
                now, rows = split_rows(rows, rooms)
                columns_now, columns = split_rows(columns, rooms)
                step_width = min(self.executor.prefill_width(now), mask.shape[1])
                targets = pad_rows(columns_now, step_width, filler=-1)
                logits = self.executor.step(
                    cache,
                    now,
                    width=step_width,
                    pick=np.flatnonzero(targets >= 0),
                    embeddings=embeddings,
                    with_hidden_states=with_hidden_states,
                )
                if result is None:
                    shape = cache.batch_size, width, logits.shape[1]
                    result = self.device.zeros(shape, dtype_name(logits.dtype))
                self._scatter(logits, targets, result)
                show_rest(max(map(len, rows)))
            return result

    def extend(
        self, cache: Cache, tokens: list[np.ndarray], embeddings: InputEmbeddings = NO_EMBEDDINGS
    ) -> None:
        """Add each row's tokens, of which there may be none, and drop the logits."""
        if any(len(row) for row in tokens):
            padded = pad_rows(tokens, min_width=2, filler=-1)
            self.feed(cache, padded, padded >= 0, keep=1, embeddings=embeddings)

    # The parts of the methods above.

    def _reusable_length(self, sequence: Sequence, prompt: np.ndarray) -> int:
        recall_point = self._recall_point(sequence.emptied(), prompt)
        return reuse.reusable_length(sequence, prompt, recall_point)

    def _recall_point(self, sequence: Sequence, prompt: np.ndarray) -> int:
        """Return how many of a prompt's tokens are prefilled before spans are recalled for it.

        That is all of them if there is nothing to recall. ``sequence`` is a prefix of the prompt.
        """
        if self.recaller is None:
            return len(prompt)
        return self.recaller.recall_point(sequence, prompt)

    def _decode_step(self, cache: Cache, tokens: list[np.ndarray]) -> Array:
        """Run a step of at most one token a row, and return a copy of each row's logits."""
        first_active = next((row for row, ids in enumerate(tokens) if len(ids)), 0)
        # An idle row has no token to pick, so it gets the logits of the first active row.
        pick = np.array([row if len(ids) else first_active for row, ids in enumerate(tokens)])
        return self.device.array(self.executor.step(cache, tokens, width=1, pick=pick))

    def _check_positions(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        """Raise if a row that cannot restart would pass the position limit with these tokens."""
        for sequence, row in zip(cache.sequences, tokens, strict=True):
            is_past = len(row) > self.limits.room(sequence.position)
            if is_past and not self._can_restart(sequence, row):
                self.limits.check_positions(sequence.position + len(row))

    def _can_restart(self, sequence: Sequence, coming: np.ndarray) -> bool:
        return self.recaller is not None and self.recaller.restarts.can_restart(sequence, coming)

    def _skip_to_last_restart(
        self, cache: Cache, tokens: list[np.ndarray], keep: int
    ) -> list[np.ndarray]:
        if self.recaller is None or not keep:  # with keep=0, every token's logits are wanted
            return tokens
        return self.recaller.skip_to_last_restart(cache, tokens, keep)

    def _restart_where_due(self, cache: Cache, tokens: list[np.ndarray]) -> None:
        """Restart the rows that have no position left for their next token."""
        if self.recaller is not None and any(map(self.recaller.restarts.is_near, cache.sequences)):
            self._make_room(cache, tokens, list(map(self._can_restart, cache.sequences, tokens)))

    def _make_room(
        self, cache: Cache, tokens: list[np.ndarray], restartable: list[bool]
    ) -> list[int]:
        """Restart the rows that are at the position limit. Return the tokens each may take next."""
        until_restart: dict[int, int] = {}
        if self.recaller is not None:
            coming = {row: ids for row, ids in enumerate(tokens) if restartable[row] and len(ids)}
            until_restart = self.recaller.restart_where_due(cache, coming)
        rooms = [self.executor.room(sequence) for sequence in cache.sequences]
        return [min(room, until_restart.get(row, room)) for row, room in enumerate(rooms)]

    def _scatter(self, logits: Array, targets: np.ndarray, result: Array) -> None:
        """Copy a step's logits to the columns of ``result`` that ``targets`` names for them."""
        rows, offsets = np.nonzero(targets >= 0)
        if len(rows):
            row_index, column_index = self.device.array(np.stack([rows, targets[rows, offsets]]))
            result[row_index, column_index] = logits[: len(rows)]
