"""Compare rewritten models with the original, teacher-forced, on passages of text."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..frontend.decoder import Decoder, device_of
from ..integrations.model import BudgetedModel
from ..integrations.tokenizing import TransformersTokenizer
from .facts import Quiz
from .readers import BudgetedReader, opening_ids

BATCH_TOKENS = 4096  # in the passages that are run together
ID_BYTES = 4  # what a cache keeps of every token
BLOCK = 256  # positions whose distributions are compared at a time


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float | None  # the standard error; None from a single sample

    @classmethod
    def of(cls, samples: Sequence[float]) -> Estimate:
        error = statistics.stdev(samples) / math.sqrt(len(samples)) if len(samples) > 1 else None
        return cls(statistics.fmean(samples), error)

    def exp(self) -> Estimate:
        return Estimate(math.exp(self.mean), self.error and self.error * math.exp(self.mean))

    def __str__(self) -> str:
        return f"{self.mean:.3f}" + ("" if self.error is None else f" ± {self.error:.3f}")


@dataclass(frozen=True)
class Result:
    budget: str
    policy: str
    kv_bits: int | None
    cache_bytes: int
    perplexity_ratio: Estimate
    kl: Estimate
    top1: Estimate
    recall: Estimate | None


@dataclass
class Candidate:
    budget: str
    policy: str
    lm: BudgetedModel
    samples: list[tuple[float, ...]] = field(default_factory=list)  # one for each passage
    recalled: list[bool] = field(default_factory=list)

    @property
    def name(self) -> str:
        bits = f", {self.lm.report.kv_bits}-bit" if self.lm.report.kv_bits else ""
        return (
            f"{self.budget} {self.policy}{bits}{', recall' if self.lm.engine.layout.recall else ''}"
        )

    @property
    def start(self) -> int:
        """The first position that is scored: the mean budget."""
        return round(self.lm.engine.layout.mean_budget)


def cut_passages(
    tokenizer: Any, text: str, length: int, count: int, shorten: bool = False
) -> Tensor:
    """Up to ``count`` passages [count, length], spread evenly over the text and not overlapping.

    With ``shorten``, a text that is too short for one gives a shorter passage.
    """
    opening = opening_ids(tokenizer)
    tokens = TransformersTokenizer(tokenizer).encode(text, special=False)
    own = length - len(opening)
    own = min(own, len(tokens)) if shorten else own
    if len(tokens) < own:
        raise ValueError(f"the text has {len(tokens)} tokens, but a passage needs {own}")
    starts = torch.linspace(0, len(tokens) - own, min(count, len(tokens) // own)).long().tolist()
    return torch.tensor([opening + tokens[start : start + own] for start in starts])


@torch.no_grad()
def evaluate(
    original: Decoder,
    candidates: Sequence[Candidate],
    passages: Tensor,
    quizzes: Sequence[Quiz] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Result]:
    """The full cache's result, then each candidate's. Errors are over passages, and over facts."""
    length = passages.shape[1]
    device = device_of(original)
    for candidate in candidates:
        candidate.lm.engine.bounds.check(length)  # the original's limit, which recall does not lift
        if candidate.start >= length - 1:
            raise ValueError(
                f"passages of {length} tokens fit in the budget {candidate.budget}, so there is "
                "nothing to measure: use longer ones"
            )
    total = len(passages) + len(quizzes)
    rows = max(BATCH_TOKENS // length, 1)
    for first in range(0, len(passages), rows):
        batch = passages[first : first + rows]
        expected = [original(passage[None].to(device))[0] for passage in batch]
        for c in candidates:
            actual = c.lm(batch, logits_to_keep=length - c.start).logits.to(device)
            for ours, theirs, passage in zip(actual, expected, batch, strict=True):
                c.samples.append(compare(ours[:-1], theirs[c.start : -1], passage[c.start + 1 :]))
        progress(first + len(batch), total)
    recalled: list[bool] = []
    for first in range(0, len(quizzes), rows):
        some = quizzes[first : first + rows]
        tail = max(quiz.tail for quiz in some)
        for quiz in some:
            recalled += quiz.recalled(original(quiz.tokens[None].to(device))[0, -tail:])
        for c in candidates:
            for quiz, logits in zip(some, _last_logits(c.lm, some, tail), strict=True):
                c.recalled += quiz.recalled(logits)
        progress(len(passages) + first + len(some), total)

    full_bytes = candidates[0].lm.engine.layout.full_cache_bytes(length)
    one = Estimate(1.0, None)
    zero = Estimate(0.0, None)
    results = [Result("full", "", None, full_bytes, one, zero, one, _share(recalled))]
    for c in candidates:
        loss, kl, top1 = map(Estimate.of, zip(*c.samples, strict=True))
        setting = (
            c.budget,
            c.policy,
            c.lm.report.kv_bits,
            c.lm.report.cache_bytes + ID_BYTES * length,
        )
        results.append(Result(*setting, loss.exp(), kl, top1, _share(c.recalled)))
    return results


def _last_logits(lm: BudgetedModel, quizzes: Sequence[Quiz], tail: int) -> Sequence[Tensor]:
    if lm.engine.layout.recall is None:
        return lm(torch.stack([quiz.tokens for quiz in quizzes]), logits_to_keep=tail).logits
    # Only generate recalls. The answers are its reply, with one token more for the last logits.
    cuts = ((quiz.tokens.tolist(), quiz.answers[0].start) for quiz in quizzes)
    return [BudgetedReader(lm, ids[:cut]).logits([], [*ids[cut:], 0]) for ids, cut in cuts]


def compare(actual: Tensor, expected: Tensor, targets: Tensor) -> tuple[float, ...]:
    """The mean extra loss, KL divergence and top-1 agreement of logits [positions, vocabulary]."""
    sums = torch.zeros(3, dtype=torch.float64)
    blocks = (x.split(BLOCK) for x in (actual, expected, targets))
    for ours, theirs, target in zip(*blocks, strict=True):
        q = ours.float().log_softmax(-1)
        p = theirs.float().log_softmax(-1)
        gap = torch.where(p.isfinite(), p - q, 0)
        loss = gap.gather(1, target[:, None].to(gap.device)).sum()
        sums += torch.stack([loss, (p.exp() * gap).sum(), (p.argmax(1) == q.argmax(1)).sum()]).cpu()
    return tuple((sums / len(targets)).tolist())


def _share(recalled: list[bool]) -> Estimate | None:
    return Estimate.of(list(map(float, recalled))) if recalled else None
