"""Logits processors: they change one reply's logits before the sampler chooses from them.

Each keeps what it needs of the history up to date as tokens are chosen, on the logits' device. So
the time for a token does not grow with the text.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from ..runtime import Array, Device
from .params import SamplingParams


class LogitsProcessor(Protocol):
    """Belongs to one reply."""

    def process(self, scores: Array) -> None:
        """Change the next token's float32 logits [vocabulary] in place. -inf bars a token."""

    def accept(self, token: int) -> None:
        """Take note of the token that has been chosen."""


class LogitBias:
    """Adds a number to the logits of some tokens."""

    def __init__(self, bias: Mapping[int, float], device: Device) -> None:
        self.ids = device.array(np.array(list(bias), np.int64))
        self.values = device.array(np.array(list(bias.values()), np.float32))

    def process(self, scores: Array) -> None:
        scores[self.ids] += self.values

    def accept(self, token: int) -> None:
        pass


class RepetitionPenalty:
    """Shrinks the logits of the tokens that the prompt or the reply holds, as transformers does."""

    def __init__(self, factor: float, prompt: np.ndarray, vocab_size: int, device: Device) -> None:
        factors = np.ones(vocab_size, np.float32)
        factors[prompt] = factor
        self.factor = factor
        self.factors = device.array(factors)
        self.xp = device.xp

    def process(self, scores: Array) -> None:
        scores[...] = self.xp.where(scores < 0, scores * self.factors, scores / self.factors)

    def accept(self, token: int) -> None:
        self.factors[token : token + 1] = self.factor


class FrequencyPenalty:
    """Lowers the logits of the reply's own tokens, once and for each time, as OpenAI's API does."""

    def __init__(self, presence: float, frequency: float, vocab_size: int, device: Device) -> None:
        self.presence = presence
        self.frequency = frequency
        self.counts = Counter[int]()
        self.penalties = device.zeros([vocab_size], "float32")

    def process(self, scores: Array) -> None:
        scores -= self.penalties

    def accept(self, token: int) -> None:
        self.counts[token] += 1
        self.penalties[token : token + 1] = self.presence + self.frequency * self.counts[token]


class SuppressTokens:
    """Bars some tokens: always, or for the reply's first ``steps`` tokens."""

    def __init__(self, ids: Iterable[int], device: Device, steps: float = math.inf) -> None:
        self.ids = device.array(np.array(list(ids), np.int64))
        self.steps_left = steps

    def process(self, scores: Array) -> None:
        if self.steps_left > 0:
            scores[self.ids] = -math.inf

    def accept(self, token: int) -> None:
        self.steps_left -= 1


def processors_for(
    params: SamplingParams, prompt: np.ndarray, vocab_size: int, device: Device
) -> list[LogitsProcessor]:
    """Build the processors that a reply's settings call for, in transformers' order."""
    processors: list[LogitsProcessor] = []
    if params.logit_bias:
        processors.append(LogitBias(params.logit_bias, device))
    if params.repetition_penalty != 1:
        processors.append(RepetitionPenalty(params.repetition_penalty, prompt, vocab_size, device))
    if params.presence_penalty or params.frequency_penalty:
        processors.append(
            FrequencyPenalty(params.presence_penalty, params.frequency_penalty, vocab_size, device)
        )
    if params.min_new_tokens:
        ends = (token for token in params.eos_token_id if token < vocab_size)
        processors.append(SuppressTokens(ends, device, steps=params.min_new_tokens))
    if params.suppress_tokens:
        processors.append(SuppressTokens(params.suppress_tokens, device))
    return processors
