"""A server's cache memory: one block, reserved at the start, and divided into rows of equal size.

    | the running batch ->              <- the prefix cache | the prompt being prefilled |

The batch always fills the first rows, so a decode step runs on no idle row. A finished conversation
stays in the *prefix cache* for its next turn, until the batch needs its row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime import Cache, Engine
from .batch import Batch
from .reply import Reply
from .request import Request


class CachedPrefix(NamedTuple):
    """A finished conversation."""

    cache: Cache  # of one row
    salt: str  # its request's `cache_salt`; only a request with the same one may reuse it


class CachePool(Batch):
    """Rows for up to ``max_batch`` replies, and one more in which prompts are prefilled."""

    def __init__(self, engine: Engine, max_batch: int) -> None:
        self.engine = engine
        self.max_batch = max_batch
        self.prefixes: dict[int, CachedPrefix] = {}  # by their row of the block, the oldest first
        self._block = engine.new_cache(max_batch + 1).storage
        self._prefilling = self._empty_row(max_batch)
        self.cache = self._rows(0, max_batch)
        self.replies = []

    def cached_texts(self, salt: str) -> list[np.ndarray]:
        """List the token ids of the conversations that a request could reuse. Thread-safe."""
        prefixes = self.prefixes.copy().values()
        return [prefix.cache.sequences[0].ids.array for prefix in prefixes if prefix.salt == salt]

    def start_prefill(self, waiting: Sequence[Request]) -> Cache:
        """Take the first request alone, and start it from the longest cached prefix of its text."""
        request = waiting[0]
        self._prefilling = self._empty_row(self.max_batch)
        lengths = {
            row: prefix.cache.seen[0]
            for row, prefix in self.prefixes.items()
            if _can_reuse(prefix, request)
        }
        if lengths:
            longest = self.prefixes.pop(max(lengths, key=lengths.__getitem__))
            self._prefilling.copy_rows([0], longest.cache, [0])
        return self.engine.prepare(self._prefilling, [request.prompt], pins=[request.pin])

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
        """The batch's last row takes this one's place. A finished conversation is kept."""
        row = self.replies.index(reply)
        last = len(self.replies) - 1
        leaving = self.cache.select_rows([row]) if reply.is_finished else None
        if row < last:
            self.cache.copy_rows([row], self.cache, [last])
        self.cache.resize(last)
        self.replies[row] = self.replies[last]
        self.replies.pop()
        free_row = self._free_row(first=last)
        if leaving is not None and free_row is not None:
            prefix = CachedPrefix(leaving, reply.request.cache_salt)
            self.prefixes[free_row] = self._moved(prefix, free_row)

    def reset(self) -> None:
        self.cache = self._rows(0, self.max_batch)
        self.replies = []

    def warm_up(self, prompt_length: int) -> None:
        """Run each kind of step once, so that no request waits for a compiler."""
        engine = self.engine
        engine.runner.first_tokens = 0  # or the first prompt would run uncompiled
        prompt = np.zeros(prompt_length, np.int64)
        engine.prefill(engine.prepare(self._empty_row(self.max_batch), [prompt]), [prompt])
        powers_of_two = (2**exponent for exponent in range(self.max_batch.bit_length() + 1))
        for rows in sorted({min(size, self.max_batch) for size in powers_of_two}):
            self.cache.resize(rows)
            engine.decode(self.cache, [0] * rows)
        if engine.recaller is not None and self.max_batch > 1:  # which prefills spans in a batch
            self.cache.resize(2)
            tokens = np.zeros((2, 2), np.int64)
            engine.feed(self.cache, tokens, tokens == 0, keep=1)
        self.reset()

    def _vacate(self, row: int) -> None:
        """Move a prefix out of the batch's way. If no row is free, the oldest prefix is dropped."""
        if row in self.prefixes and self._free_row(first=row) is None:
            del self.prefixes[next(iter(self.prefixes))]
        if row not in self.prefixes:
            return
        free_row = self._free_row(first=row)
        assert free_row is not None
        moved = self._moved(self.prefixes[row], free_row)
        entries = (
            (free_row, moved) if old == row else (old, x) for old, x in self.prefixes.items()
        )
        self.prefixes = dict(entries)  # in the same order of age

    def _free_row(self, first: int) -> int | None:
        """Return the row without a prefix that is furthest from the batch, from ``first`` on."""
        return max(set(range(first, self.max_batch)) - set(self.prefixes), default=None)

    def _moved(self, prefix: CachedPrefix, row: int) -> CachedPrefix:
        cache = self._empty_row(row)
        cache.copy_rows([0], prefix.cache, [0])
        return CachedPrefix(cache, prefix.salt)

    def _rows(self, start: int, stop: int) -> Cache:
        """Return a cache with no rows yet, which can grow into these rows of the block."""
        return Cache(self._block.sub_storage(start, stop), self.engine.weights)

    def _empty_row(self, row: int) -> Cache:
        cache = self._rows(row, row + 1)
        cache.resize(1)
        return cache


def _can_reuse(prefix: CachedPrefix, request: Request) -> bool:
    """Whether a request's prompt holds all of a conversation, and goes on from it."""
    sequence = prefix.cache.sequences[0]
    if prefix.salt != request.cache_salt or sequence.pinned != request.pin:
        return False
    return sequence.is_prefix_of(request.prompt[:-1])
