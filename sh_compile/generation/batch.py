"""Where the scheduler's replies keep their keys and values.

A Session's replies stay in the rows of one cache, which may be the caller's: ``FixedBatch``. A
server's come and go, in the rows of a ``CachePool`` (``pool.py``).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..runtime import Cache, Engine
from .reply import Reply
from .request import Request


class Batch(ABC):
    """The cache whose rows are decoded together, and the reply that each row belongs to."""

    engine: Engine
    cache: Cache
    replies: list[Reply | None]  # for each row; None if it is idle
    waits_for_all_rows = False  # whether a reply that ends sooner makes room for no other
    needs_whole_replies = False  # whether a row must hold all of its reply when that leaves

    @abstractmethod
    def start_prefill(self, waiting: Sequence[Request]) -> Cache:
        """Return a prepared cache with a row for each of the first few waiting requests."""

    def prefill_chunk(self, cache: Cache, prompt: np.ndarray) -> bool:
        """Prefill one step of a lone prompt. Return False if the rest must go to ``prefill``."""
        return self.engine.prefill_chunk(cache, prompt)

    @property
    @abstractmethod
    def is_full(self) -> bool:
        """Whether another reply must wait for a row."""

    @abstractmethod
    def join(self, reply: Reply, prefilled_row: int) -> None:
        """Give a reply a row that goes on from a row of the latest ``start_prefill``."""

    @abstractmethod
    def leave(self, reply: Reply) -> None:
        """Free the row of a reply that has finished or is no longer wanted."""

    @abstractmethod
    def reset(self) -> None:
        """Drop all replies, after a step has failed and left the cache in an unknown state."""


class FixedBatch(Batch):
    """One row for each request, which must ask for one reply. All rows are prefilled together."""

    waits_for_all_rows = True

    def __init__(self, engine: Engine, cache: Cache, *, is_callers: bool = True) -> None:
        """``cache`` has a row for each request that will come, or one row that they all extend.

        Unless it ``is_callers``, nobody will go on from it.
        """
        self.engine = engine
        self.cache = cache
        self.needs_whole_replies = is_callers
        self.replies = []

    def start_prefill(self, waiting: Sequence[Request]) -> Cache:
        prompts = [request.prompt for request in waiting]
        pins = [request.pin for request in waiting]
        self.cache = self.engine.prepare(self.cache, prompts, pins=pins)
        self.replies = [None] * len(waiting)
        return self.cache

    @property
    def is_full(self) -> bool:
        return False

    def join(self, reply: Reply, prefilled_row: int) -> None:
        self.replies[prefilled_row] = reply

    def leave(self, reply: Reply) -> None:
        self.replies[self.replies.index(reply)] = None

    def reset(self) -> None:
        self.replies = [None] * len(self.replies)
