"""Greedy replies by a model with its full cache, and by the same model with a budget.

Prompts that begin alike share that prefill, which changes nothing but rounding.
"""

import abc
import copy
import itertools
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from transformers import DynamicCache

from sh_compile.integrations.model import BudgetedModel
from sh_compile.runtime import Cache
from sh_compile.runtime.recall import QUESTION

AnyCache = TypeVar("AnyCache")


class Replier(abc.ABC, Generic[AnyCache]):
    """A model that keeps the cache of the last prefix."""

    def __init__(self, end_token: int) -> None:
        self.end_token = end_token
        self._prefix = np.empty(0, np.int64)
        self._prefix_cache = self._new_cache()

    def cache_for(self, prompt: np.ndarray, shared: int) -> AnyCache:
        """Return a cache that has read a prompt's first ``shared`` tokens, or nearly so many."""
        prefix = prompt[: max(shared - QUESTION, 0)]  # spans come back before a question is read
        if not np.array_equal(prefix[: len(self._prefix)], self._prefix):
            self._prefix = prefix[:0]
            self._prefix_cache = self._new_cache()
        if len(prefix) > len(self._prefix):
            self._feed(self._prefix_cache, prefix[len(self._prefix) :])
            self._prefix = prefix
        return self._copy(self._prefix_cache)

    def reply(self, cache: AnyCache, prompt: np.ndarray, longest: int) -> Iterator[int]:
        """Yield the tokens of the greedy reply, with the one that ends it."""
        for token in itertools.islice(self._likeliest(cache, prompt), longest):
            yield token
            if token == self.end_token:
                return

    @abc.abstractmethod
    def _likeliest(self, cache: AnyCache, prompt: np.ndarray) -> Iterator[int]:
        """Yield the likeliest token after a prompt, and after that one, without end."""

    @abc.abstractmethod
    def _new_cache(self) -> AnyCache: ...

    @abc.abstractmethod
    def _copy(self, cache: AnyCache) -> AnyCache: ...

    @abc.abstractmethod
    def _feed(self, cache: AnyCache, ids: np.ndarray) -> Any: ...


class FullReplier(Replier[DynamicCache]):
    def __init__(self, model: torch.nn.Module, end_token: int) -> None:
        self.model = model
        super().__init__(end_token)

    def _likeliest(self, cache: DynamicCache, prompt: np.ndarray) -> Iterator[int]:
        ids = prompt[cache.get_seq_length() :]
        while True:
            token = int(self._feed(cache, ids).argmax())
            yield token
            ids = np.array([token])

    def _new_cache(self) -> DynamicCache:
        return DynamicCache()

    def _copy(self, cache: DynamicCache) -> DynamicCache:
        return copy.deepcopy(cache)

    @torch.no_grad()
    def _feed(self, cache: DynamicCache, ids: np.ndarray) -> torch.Tensor:
        tokens = torch.from_numpy(ids)[None]
        return self.model(tokens, past_key_values=cache, logits_to_keep=1).logits


class BudgetedReplier(Replier[Cache]):
    def __init__(self, lm: BudgetedModel, end_token: int) -> None:
        self.engine = lm.engine
        super().__init__(end_token)

    def _likeliest(self, cache: Cache, prompt: np.ndarray) -> Iterator[int]:
        logits = self.engine.prefill(self.engine.prepare(cache, [prompt]), [prompt])
        while True:
            token = int(logits.argmax())
            yield token
            logits = self.engine.decode(cache, [token])

    def _new_cache(self) -> Cache:
        return self.engine.new_cache(1)

    def _copy(self, cache: Cache) -> Cache:
        return cache.clone()

    def _feed(self, cache: Cache, ids: np.ndarray) -> None:
        self.engine.feed(cache, [ids], np.ones((1, len(ids)), bool), keep=1)
