"""Compares transformed models with the original, teacher-forced, on passages of text.

A *needle* is a made-up fact that is planted early in a passage, and asked for at its end. A
*candidate* is a transformed model that is measured. *Recall* has two meanings here. A model with
recall brings evicted text back into its cache. The measure ``recall`` is the share of needles that
a model gets right, with that feature or without it.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..frontend.decoder import Decoder, device_of
from ..integrations.model import BudgetedModel
from ..integrations.tokenizing import TransformersTokenizer
from .needles import NeedleSample
from .prefilled import PrefilledBudgetedModel
from .prompts import bos_ids

BATCH_TOKENS = 4096  # in all the passages of one batch
ID_BYTES = 4  # a cache keeps the id of every token, evicted or not
POSITIONS_PER_BLOCK = 256  # distributions are compared in blocks, to bound the memory

Progress = Callable[[int, int], None]  # is called with the work done, and the work in all


@dataclass(frozen=True)
class Estimate:
    """The mean of some samples, with its standard error."""

    mean: float
    error: float | None  # None for a single sample

    @classmethod
    def of(cls, samples: Sequence[float]) -> Estimate:
        error = statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None
        return cls(statistics.fmean(samples), error)

    def exp(self) -> Estimate:
        """Return the exponential of the mean, with its error to first order."""
        mean = math.exp(self.mean)
        return Estimate(mean, None if self.error is None else self.error * mean)

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.error is None else f" ± {self.error:.3f}")


class Comparison(NamedTuple):
    """How a model's logits differ from the original's, as means over the positions of a text."""

    extra_loss: float  # in cross-entropy on the text, which is the log of the perplexity ratio
    kl: float  # KL(original || model)
    top1: float  # the share of positions at which both have the same likeliest token


@dataclass(frozen=True)
class Result:
    """One row of the table that ``sh-compile eval`` prints. The fields are keys in its JSON."""

    budget: str
    policy: str
    kv_bits: int | None
    with_recall: bool | None  # whether evicted text can come back; None for the full cache
    cache_bytes: int  # for one passage
    perplexity_ratio: Estimate
    kl: Estimate
    top1: Estimate
    recall: Estimate | None  # the share of planted facts that came back whole: the column "facts"


@dataclass
class Candidate:
    """A transformed model under evaluation, with its labels and its measurements so far."""

    budget: str
    policy: str
    lm: BudgetedModel
    comparisons: list[Comparison] = field(default_factory=list)  # one for each passage
    recalled: list[bool] = field(default_factory=list)  # one for each needle

    @property
    def name(self) -> str:
        """The label of its column in the table of tasks, such as "800 merge, 4-bit, recall"."""
        name = f"{self.budget} {self.policy}"
        if self.lm.report.kv_bits:
            name += f", {self.lm.report.kv_bits}-bit"
        if self.lm.engine.layout.recall:
            name += ", recall"
        return name

    @property
    def first_scored(self) -> int:
        """The first position that is scored. It is the mean budget, where eviction begins."""
        return round(self.lm.engine.layout.mean_budget)

    def result(self, length: int) -> Result:
        """Average the measurements, which were made on passages of ``length`` tokens."""
        extra_loss = Estimate.of([comparison.extra_loss for comparison in self.comparisons])
        return Result(
            budget=self.budget,
            policy=self.policy,
            kv_bits=self.lm.report.kv_bits,
            with_recall=self.lm.engine.layout.recall is not None,
            cache_bytes=self.lm.report.cache_bytes + ID_BYTES * length,
            perplexity_ratio=extra_loss.exp(),
            kl=Estimate.of([comparison.kl for comparison in self.comparisons]),
            top1=Estimate.of([comparison.top1 for comparison in self.comparisons]),
            recall=_share_recalled(self.recalled),
        )


def cut_passages(
    tokenizer: PreTrainedTokenizerBase, text: str, length: int, count: int, *, shorten: bool = False
) -> Tensor:
    """Return up to ``count`` passages [count, length], spread evenly and not overlapping.

    Each begins with BOS if the tokenizer adds one. With ``shorten``, a text that is too short for
    one passage gives a shorter passage instead of an error.
    """
    bos = bos_ids(tokenizer)
    tokens = TransformersTokenizer(tokenizer).encode(text, special=False)
    width = length - len(bos)
    if shorten:
        width = min(width, len(tokens))
    if len(tokens) < width:
        raise ValueError(f"the text has {len(tokens)} tokens, but a passage needs {width}")
    count = min(count, len(tokens) // width)
    starts = torch.linspace(0, len(tokens) - width, count).long().tolist()
    return torch.tensor([bos + tokens[start : start + width] for start in starts])


@torch.no_grad()
def evaluate(
    original: Decoder,
    candidates: Sequence[Candidate],
    passages: Tensor,
    needle_samples: Sequence[NeedleSample] = (),
    *,
    progress: Progress | None = None,
) -> list[Result]:
    """Measure the candidates on passages [count, length], and on needle samples of that length.

    Returns the full cache's result, and then each candidate's. Standard errors are over passages,
    and for recall over needles.
    """
    length = passages.shape[1]
    for candidate in candidates:
        candidate.lm.engine.bounds.check(length)  # the original's limit, which recall does not lift
        if candidate.first_scored >= length - 1:
            raise ValueError(
                f"passages of {length} tokens fit in the budget {candidate.budget}, so there is "
                "nothing to measure: use longer ones"
            )

    total = len(passages) + len(needle_samples)
    batch_size = max(BATCH_TOKENS // length, 1)
    for first in range(0, len(passages), batch_size):
        batch = passages[first : first + batch_size]
        _measure_passages(original, candidates, batch)
        if progress is not None:
            progress(first + len(batch), total)
    recalled_by_original: list[bool] = []
    for first in range(0, len(needle_samples), batch_size):
        samples = needle_samples[first : first + batch_size]
        recalled_by_original += _measure_needles(original, candidates, samples)
        if progress is not None:
            progress(len(passages) + first + len(samples), total)

    full = Result(
        budget="full",
        policy="",
        kv_bits=None,
        with_recall=None,
        cache_bytes=candidates[0].lm.engine.layout.full_cache_bytes(length),
        perplexity_ratio=Estimate(1.0, None),
        kl=Estimate(0.0, None),
        top1=Estimate(1.0, None),
        recall=_share_recalled(recalled_by_original),
    )
    return [full, *(candidate.result(length) for candidate in candidates)]


def _measure_passages(original: Decoder, candidates: Sequence[Candidate], batch: Tensor) -> None:
    """Add a ``Comparison`` for each passage of the batch to each candidate."""
    device = device_of(original)
    references = [original(passage[None].to(device))[0] for passage in batch]
    for candidate in candidates:
        start = candidate.first_scored
        logits = candidate.lm(batch, logits_to_keep=batch.shape[1] - start).logits.to(device)
        for actual, expected, passage in zip(logits, references, batch, strict=True):
            comparison = compare_logits(actual[:-1], expected[start:-1], passage[start + 1 :])
            candidate.comparisons.append(comparison)


def _measure_needles(
    original: Decoder, candidates: Sequence[Candidate], samples: Sequence[NeedleSample]
) -> list[bool]:
    """Record which needles each candidate recalls, and return which ones the original does."""
    device = device_of(original)
    logits_to_keep = max(sample.logits_to_keep for sample in samples)
    recalled_by_original = []
    for sample in samples:
        logits = original(sample.tokens[None].to(device))[0, -logits_to_keep:]
        recalled_by_original += sample.recalled(logits)
    for candidate in candidates:
        final_logits = _final_logits(candidate.lm, samples, logits_to_keep)
        for sample, logits in zip(samples, final_logits, strict=True):
            candidate.recalled += sample.recalled(logits)
    return recalled_by_original


def _final_logits(
    lm: BudgetedModel, samples: Sequence[NeedleSample], logits_to_keep: int
) -> Sequence[Tensor]:
    """Return, for each sample, the logits of enough final positions to cover its answers."""
    if lm.engine.layout.recall is None:
        batch = torch.stack([sample.tokens for sample in samples])
        return lm(batch, logits_to_keep=logits_to_keep).logits
    # Only generate recalls, so everything from the first answer on is forced as its reply.
    logits = []
    for sample in samples:
        ids = sample.tokens.tolist()
        prompt_length = sample.answers[0].start
        target = [*ids[prompt_length:], 0]  # one token more, to get the last position's logits
        logits.append(PrefilledBudgetedModel(lm, ids[:prompt_length]).forced_logits([], target))
    return logits


def compare_logits(actual: Tensor, expected: Tensor, targets: Tensor) -> Comparison:
    """Compare logits [positions, vocabulary] with the original's. ``targets`` are the next ids."""
    sums = torch.zeros(3, dtype=torch.float64)
    for actual_block, expected_block, target_block in zip(
        actual.split(POSITIONS_PER_BLOCK),
        expected.split(POSITIONS_PER_BLOCK),
        targets.split(POSITIONS_PER_BLOCK),
        strict=True,
    ):
        log_q = actual_block.float().log_softmax(-1)
        log_p = expected_block.float().log_softmax(-1)
        log_ratio = torch.where(log_p.isfinite(), log_p - log_q, 0)
        extra_loss = log_ratio.gather(1, target_block[:, None].to(log_ratio.device)).sum()
        kl = (log_p.exp() * log_ratio).sum()
        agreements = (log_p.argmax(1) == log_q.argmax(1)).sum()
        sums += torch.stack([extra_loss, kl, agreements]).cpu()
    return Comparison._make((sums / len(targets)).tolist())


def _share_recalled(recalled: list[bool]) -> Estimate | None:
    return Estimate.of(list(map(float, recalled))) if recalled else None
