"""Chooses the next token of every row of a batch, on the device that holds the logits.

The probabilities are those of transformers' temperature, top-k, top-p and min-p, in that order.
Each reply draws one random number a token from a generator of its own. So what it samples depends
neither on the other rows nor on the device, apart from rounding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime import Array, Device
from .logits_processors import LogitsProcessor
from .params import SamplingParams

BLOCK = 256  # weights that are summed at once, which is far faster than a running sum
BELOW_ONE = 1 - 1e-12  # the largest share of a total to search for; no running sum passes all of it


class SamplingState:
    """What the sampler keeps for one reply."""

    def __init__(
        self,
        params: SamplingParams,
        processors: Sequence[LogitsProcessor] = (),
        num_logprobs: int | None = None,
    ) -> None:
        """``num_logprobs`` asks for each token's log-probability, and for so many alternatives."""
        self.params = params
        self.processors = processors
        self.num_logprobs = num_logprobs
        self.random = np.random.default_rng(None if params.seed is None else params.seed % 2**64)


class Sample(NamedTuple):
    token: int | None  # None if every token is barred, or the logits are not finite
    logprobs: list[tuple[int, float]]  # of this token and then of the likeliest, if asked for


class Sampler:
    """Samples from logits that an engine has made on ``device``."""

    def __init__(self, device: Device) -> None:
        self._logits_device = device
        self.device = device.for_sampling()

    def sample(self, logits: Array, states: Sequence[SamplingState | None]) -> list[Sample]:
        """Choose a token for each row of ``logits`` [batch, vocabulary].

        The result for a row without a state means nothing.
        """
        if self.device is not self._logits_device:
            logits = self._logits_device.to_numpy(logits)
        with self.device.plain_mode(), np.errstate(all="ignore"):
            tokens = self.device.to_numpy(self._choose(self.process(logits, states), states))
            samples = []
            for row, (token, state) in enumerate(zip(tokens.tolist(), states, strict=True)):
                if state is None or token < 0:
                    samples.append(Sample(None, []))
                    continue
                for processor in state.processors:
                    processor.accept(token)
                logprobs = []
                if state.num_logprobs is not None:
                    logprobs = self._logprobs(logits[row], token, state.num_logprobs)
                samples.append(Sample(token, logprobs))
        return samples

    def score(
        self, logits: Array, tokens: Sequence[int], num_alternatives: int
    ) -> list[list[tuple[int, float]]]:
        """Return the log-probabilities of a given token, and of the likeliest, for each row."""
        if self.device is not self._logits_device:
            logits = self._logits_device.to_numpy(logits)
        with self.device.plain_mode(), np.errstate(all="ignore"):
            rows = zip(logits, tokens, strict=True)
            return [self._logprobs(row, token, num_alternatives) for row, token in rows]

    def process(self, logits: Array, states: Sequence[SamplingState | None]) -> Array:
        """Return a float32 copy of the logits, to which each row's processors have been applied."""
        scores = self.device.cast(logits, "float32")
        for row, state in enumerate(states):
            for processor in state.processors if state else ():
                processor.process(scores[row])
        return scores

    def weigh(self, scores: Array, params: Sequence[SamplingParams]) -> Array:
        """Turn processed logits into each token's probability, up to a factor for each row.

        The result has zeros after the vocabulary, up to a whole number of blocks.
        """
        xp = self.device.xp
        rows, vocab_size = scores.shape
        top_ks = [each.top_k if each.top_k < vocab_size else 0 for each in params]
        settings = [
            [np.clip(1 / each.temperature, 1e-30, 1e30), top_k, 1 - each.top_p, each.min_p, row]
            for row, (each, top_k) in enumerate(zip(params, top_ks, strict=True))
        ]
        # All rows' settings go to the device in one copy.
        columns = self.device.array(np.array(settings, np.float64)).T
        scale, top_k, dropped_share, min_p, row_numbers = columns
        row_numbers = self.device.cast(row_numbers, "int64")

        padded = self.device.empty((rows, math.ceil(vocab_size / BLOCK) * BLOCK), "float32")
        padded[:, vocab_size:] = 0
        weights = padded[:, :vocab_size]
        xp.subtract(scores, xp.amax(scores, 1)[:, None], out=weights)
        weights *= self.device.cast(scale, "float32")[:, None]
        xp.exp(weights, out=weights)  # the likeliest token now weighs 1

        if any(top_ks):
            largest = self.device.largest(scores, max(top_ks))
            kth = largest[row_numbers, self.device.cast(top_k, "int64") - 1]
            weights *= scores >= xp.where(top_k > 0, kth, -math.inf)[:, None]
        floor = self.device.cast(min_p, "float32")
        if any(each.top_p < 1 for each in params):
            ascending = self.device.sort(padded)
            least_kept = self._search_cumulative(ascending, dropped_share, row_numbers)
            floor = xp.maximum(floor, ascending[row_numbers, least_kept])
        if any(each.top_p < 1 or each.min_p for each in params):
            weights *= weights >= floor[:, None]
        return padded

    def _choose(self, scores: Array, states: Sequence[SamplingState | None]) -> Array:
        """Return each row's token, or -1 where none can be chosen."""
        xp = self.device.xp
        tokens = scores.argmax(1)
        sampled = {row: x for row, x in enumerate(states) if x and not x.params.is_greedy}
        if sampled:
            numbers = [[row, place] for place, row in enumerate(sampled)]
            rows, places = self.device.array(np.array(numbers, np.int64)).T
            own_scores = scores if len(sampled) == len(states) else scores[rows]
            weights = self.weigh(own_scores, [state.params for state in sampled.values()])
            draws = np.array([state.random.random() for state in sampled.values()])
            tokens[rows] = self._search_cumulative(weights, self.device.array(draws), places)
        return xp.where(xp.isfinite(xp.amax(scores, 1)), tokens, -1)

    def _search_cumulative(self, weights: Array, shares: Array, row_numbers: Array) -> Array:
        """Return the first index in each row at which the running sum passes a share of the total.

        The entry there is never zero. The search finds the block first, and then the entry in it.
        """
        blocks = weights.reshape(len(weights), -1, BLOCK)
        block, shares = self._locate(blocks.sum(2), shares, row_numbers)
        entry, _ = self._locate(blocks[row_numbers, block], shares, row_numbers)
        return block * BLOCK + entry

    def _locate(self, weights: Array, shares: Array, row_numbers: Array) -> tuple[Array, Array]:
        """Return the entry of each row in which a share of the total falls, and how far into it."""
        weights = self.device.cast(weights, "float64")
        running = weights.cumsum(1)
        target = shares.clip(0, BELOW_ONE) * running[:, -1]
        index = (running <= target[:, None]).sum(1).clip(0, weights.shape[1] - 1)
        within = 1 - (running[row_numbers, index] - target) / weights[row_numbers, index]
        return index, within

    def _logprobs(self, logits: Array, token: int, count: int) -> list[tuple[int, float]]:
        """Return the model's own log-probabilities, before any temperature, bias or penalty."""
        xp = self.device.xp
        shifted = self.device.cast(logits, "float64")
        shifted -= shifted.max()
        logprobs = shifted - xp.log(xp.exp(shifted).sum())
        best = self.device.arg_largest(logprobs, count)
        values = xp.concatenate([logprobs[token : token + 1], logprobs[best]])
        ids = [token, *self.device.to_numpy(best).tolist()]
        return list(zip(ids, self.device.to_numpy(values).tolist(), strict=True))
