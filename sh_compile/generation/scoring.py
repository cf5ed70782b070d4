"""The log-probabilities of a prompt's own tokens, as an evaluation harness asks for them.

They are those of the model's plain forward pass. Recall plays no part in them, since it chooses
text by the prompt's last tokens, which would let a token's score depend on what follows it.
"""

import numpy as np

from ..runtime import Cache, Engine
from .request import PromptLogprobs
from .sampler import Sampler

SCORING_CHUNK = 64  # the most tokens whose logits are in memory at a time


class PromptScorer:
    """Prefills a prompt in steps, and keeps only a few numbers of each token's logits."""

    def __init__(
        self,
        engine: Engine,
        cache: Cache,
        prompt: np.ndarray,
        num_alternatives: int,
        fork_at: int | None = None,
    ) -> None:
        """``cache`` has one empty row. Past ``fork_at`` tokens, a copy of it goes on instead."""
        self._engine = engine
        self._cache = cache
        self._prompt = prompt
        self._fork_at = fork_at
        self._sampler = Sampler(engine.device)
        self._num_alternatives = min(num_alternatives, engine.bounds.vocab_size)
        shape = len(prompt) - 1, self._num_alternatives + 1
        self.result = PromptLogprobs(np.empty(shape, np.int32), np.empty(shape, np.float64))

    def step(self) -> bool:
        """Score some more tokens. Return False if there were none left."""
        start = self._cache.seen[0]
        room = min(self._engine.executor.room(self._cache.sequences[0]), SCORING_CHUNK)
        stop = min(start + room, len(self._prompt) - 1)
        if start == stop:
            return False
        if start == self._fork_at:
            self._cache = self._cache.clone()
        elif self._fork_at is not None and start < self._fork_at:
            stop = min(stop, self._fork_at)

        tokens = self._prompt[None, start:stop]
        logits = self._engine.feed(self._cache, tokens, np.ones(tokens.shape, bool), keep=0)[0]
        following = self._prompt[start + 1 : stop + 1].tolist()
        scored = self._sampler.score(logits, following, self._num_alternatives)
        for index, pairs in enumerate(scored, start):
            self.result.ids[index] = [token for token, _ in pairs]
            self.result.values[index] = [logprob for _, logprob in pairs]
        return True
