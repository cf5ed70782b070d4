"""A server's cache memory: one block, reserved at the start, and divided into rows of equal size.

    | the running batch ->        <- checkpoints | spare rows | the prompt being prefilled |

The batch always fills the first rows, so a decode step runs on no idle row. The rows that it does
not need hold *checkpoints*: states of earlier prompts, from which later ones can start (see
``prefix_cache.py``). The batch never grows into the *spare* rows, so a busy server keeps some too.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ..runtime import Cache, Engine
from .batch import Batch
from .prefix_cache import Kind, Prefix, PrefixCache, Stop
from .reply import Reply
from .request import Request

SPARE_ROWS = 2


class CachePool(Batch):
    """Rows for up to ``max_batch`` replies, for checkpoints, and one for prefilling prompts."""

    def __init__(self, engine: Engine, max_batch: int, spare_rows: int = SPARE_ROWS) -> None:
        self.engine = engine
        self.max_batch = max_batch
        self.num_rows = max_batch + spare_rows + 1
        self.prefixes = PrefixCache(engine)
        self._block = engine.new_cache(self.num_rows).storage
        self._prefill_row = self.num_rows - 1
        self._prefilling = self._empty_row(self._prefill_row)
        self._prefilling_salt = ""
        self._stops = deque[Stop]()  # the checkpoints that the prompt being prefilled will make
        self.cache = self._rows(0, max_batch)
        self.replies = []

    def start_prefill(self, waiting: Sequence[Request]) -> Cache:
        """Take the first request alone, and start it from the longest checkpoint that it can."""
        request = waiting[0]
        self._prefilling = self._empty_row(self._prefill_row)
        self._prefilling_salt = request.cache_salt
        self._stops.clear()
        if request.num_prompt_logprobs is None:  # a checkpoint has no logits of its tokens
            hit, stops = self.prefixes.look_up(request)
            self._stops.extend(stops)
            if hit is not None:
                self._prefilling.copy_rows([0], hit.cache, [0])
        return self.engine.prepare(self._prefilling, [request.prompt], pins=[request.pin])

    def prefill_chunk(self, cache: Cache, prompt: np.ndarray) -> bool:
        """End a step at each planned checkpoint, and make the checkpoint."""
        if not self._stops:
            return super().prefill_chunk(cache, prompt)
        length, kind = self._stops[0]
        if not self.engine.prefill_chunk(cache, prompt[:length]):
            room = self.engine.executor.room(cache.sequences[0])
            self.engine.extend(cache, [prompt[cache.seen[0] : length][:room]])
        if cache.seen[0] == length:
            self._stops.popleft()
            self._keep(cache, kind, self._prefilling_salt)
        return True

    @property
    def is_full(self) -> bool:
        return len(self.replies) == self.max_batch

    def join(self, reply: Reply, prefilled_row: int) -> None:
        row = len(self.replies)
        self.replies.append(reply)
        self._vacate(row)
        self.cache.resize(row + 1)
        self.cache.copy_rows([row], self._prefilling, [prefilled_row])

    def leave(self, reply: Reply) -> None:
        """The batch's last row takes this one's place. A finished conversation may be kept."""
        row = self.replies.index(reply)
        last = len(self.replies) - 1
        is_shareable = reply.is_finished and not reply.cache_use.recalled
        leaving = self.cache.select_rows([row]) if is_shareable else None
        if row < last:
            self.cache.copy_rows([row], self.cache, [last])
        self.cache.resize(last)
        self.replies[row] = self.replies[last]
        self.replies.pop()
        if leaving is not None:
            self._keep(leaving, Kind.END, reply.request.cache_salt)

    def reset(self) -> None:
        self.cache = self._rows(0, self.max_batch)
        self.replies = []

    def warm_up(self, prompt_length: int, *, speculate: bool = True) -> None:
        """Run each kind of step once, so that no request waits for a compiler."""
        engine = self.engine
        engine.runner.first_tokens = 0  # or the first prompt would run uncompiled
        prompt = np.zeros(prompt_length, np.int64)
        engine.prefill(engine.prepare(self._empty_row(self._prefill_row), [prompt]), [prompt])
        powers_of_two = (2**exponent for exponent in range(self.max_batch.bit_length() + 1))
        for rows in sorted({min(size, self.max_batch) for size in powers_of_two}):
            self.cache.resize(rows)
            engine.decode(self.cache, [0] * rows)
        # Spans are prefilled in a batch, and drafts are verified in one.
        takes_drafts = speculate and engine.runner.can_verify_drafts(1, with_extras=False)
        if (engine.recaller is not None or takes_drafts) and self.max_batch > 1:
            self.cache.resize(2)
            tokens = np.zeros((2, 2), np.int64)
            engine.feed(self.cache, tokens, tokens == 0, keep=1)
        self.reset()

    def _keep(self, source: Cache, kind: Kind, salt: str) -> None:
        """Copy a cache of one row as a checkpoint, unless the batch has taken every row."""
        if kind is Kind.END:
            self.prefixes.supersede(source.sequences[0], salt)
        row = self._claim_row()
        if row is not None:
            self.prefixes.add(Prefix(self._copy(source, row), row, kind, salt))

    def _vacate(self, row: int) -> None:
        """Move a checkpoint out of a row that the batch has just taken, or else drop one."""
        in_the_way = next((prefix for prefix in self.prefixes if prefix.row == row), None)
        if in_the_way is None:
            return
        target = self._claim_row()
        if target is not None and target != row:  # it is `row` if that checkpoint was dropped
            in_the_way.cache = self._copy(in_the_way.cache, target)
            in_the_way.row = target

    def _claim_row(self) -> int | None:
        """Return the free row that is furthest from the batch, or that of a dropped checkpoint."""
        taken = {prefix.row for prefix in self.prefixes}
        free = set(range(len(self.replies), self._prefill_row)) - taken
        if free:
            return max(free)
        dropped = self.prefixes.drop_one()
        return None if dropped is None else dropped.row

    def _copy(self, source: Cache, row: int) -> Cache:
        cache = self._empty_row(row)
        cache.copy_rows([0], source, [0])
        return cache

    def _rows(self, start: int, stop: int) -> Cache:
        """Return a cache with no rows yet, which can grow into these rows of the block."""
        return Cache(self._block.sub_storage(start, stop), self.engine.weights)

    def _empty_row(self, row: int) -> Cache:
        cache = self._rows(row, row + 1)
        cache.resize(1)
        return cache
