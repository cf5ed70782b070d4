"""Chooses one row's tokens, as transformers' logits processors would, and in their order."""

import numpy as np

from .params import SamplingParams


class Sampler:
    """It has its own random numbers, so a row's sample does not depend on its neighbours."""

    def __init__(self, settings: SamplingParams, prompt: np.ndarray, vocab_size: int) -> None:
        for name in ("logit_bias", "suppress_tokens"):
            if (last := max(getattr(settings, name), default=0)) >= vocab_size:
                raise ValueError(
                    f"{name}: token id {last} is outside the vocabulary (0 to {vocab_size - 1})"
                )
        self.settings = settings
        self.count = 0
        self.random = np.random.default_rng(settings.seed and settings.seed % 2**64)
        self.written = np.zeros(vocab_size, np.int32)
        self.occurs = np.zeros(vocab_size, bool)
        self.occurs[prompt] = True

    def choose(self, logits: np.ndarray) -> int:
        scores = self.scores(logits)
        token = int(scores.argmax())
        if not self.settings.is_greedy:
            allowed = np.flatnonzero(scores > -np.inf)
            token = int(self.random.choice(allowed, p=_softmax(scores[allowed])))
        self.written[token] += 1
        self.occurs[token], self.count = True, self.count + 1
        return token

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """[vocabulary] -> the logits to choose from, with -inf for the tokens that are barred."""
        s = self.settings
        scores = logits.astype(np.float32)
        scores[list(s.logit_bias)] += list(s.logit_bias.values())
        if (factor := s.repetition_penalty) != 1:
            repeated = scores[self.occurs]
            scores[self.occurs] = np.where(repeated < 0, repeated * factor, repeated / factor)
        if s.presence_penalty or s.frequency_penalty:
            scores -= s.presence_penalty * (self.written > 0) + s.frequency_penalty * self.written
        early_ends = s.eos_token_id if self.count < s.min_new_tokens else ()
        scores[[t for t in (*s.suppress_tokens, *early_ends) if t < len(scores)]] = -np.inf
        if not np.isfinite(scores.max()):
            raise ValueError("no token can be chosen: all are barred, or the logits are not finite")
        return scores if s.is_greedy else self._narrowed(scores)

    def _narrowed(self, scores: np.ndarray) -> np.ndarray:
        s = self.settings
        scores = (scores - scores.max()) / np.float64(s.temperature)
        if 0 < s.top_k < len(scores):
            scores[scores < np.partition(scores, -s.top_k)[-s.top_k]] = -np.inf
        if s.top_p < 1:
            allowed = np.flatnonzero(scores > -np.inf)
            rising = allowed[scores[allowed].argsort()]
            unlikely = _softmax(scores[rising]).cumsum() <= 1 - s.top_p
            scores[rising[:-1][unlikely[:-1]]] = -np.inf
        if s.min_p:
            scores[scores < np.log(s.min_p)] = -np.inf
        return scores


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()
