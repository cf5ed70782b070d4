"""Asks models the questions about a document, and scores their replies.

A *system* is one of the things compared: the original model, or a transformed one with its options.
"""

import collections
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..runtime import shared_length
from .documents import Document, Question
from .prefilled import Prefill, PrefilledModel, never_stop
from .prompts import Ids, PromptFormat
from .quality import Estimate, compare_logits

MAX_ANSWER_TOKENS = 40
MAX_SUMMARY_TOKENS = 128
NGRAM = 4  # tokens; a run this long that comes twice in a summary counts as a repeat
FULL = "full"  # the name of the system that is the original model, with its full cache


@dataclass(frozen=True)
class Score:
    """One system's score on one question. The fields are keys in the JSON that ``eval`` writes."""

    system: str
    measure: str  # the task's name, or that of one of its several metrics
    length: int  # of the document, in tokens
    depth: float | None  # the share of the document that comes before the answer
    value: float
    reply: str = ""


@torch.no_grad()
def score_document(
    systems: Mapping[str, Prefill], prompt_format: PromptFormat, document: Document
) -> Iterator[Score]:
    """Prefill the document in each system in turn, and yield its scores on all the questions.

    Summaries are compared with the first system's, which must then be the original model.
    """
    by_task = collections.defaultdict(list)
    for question in document.questions:
        by_task[question.task].append(question)

    reference = None
    for system, prefill in systems.items():
        scorer = _Scorer(prefill(prompt_format.prefix + document.tokens), prompt_format)
        for task, questions in by_task.items():
            if task == "summary":
                if reference is None:
                    reference = _ReferenceSummary(scorer, scorer.summarize(questions[0]))
                metrics = scorer.score_summary(questions[0], reference)
            elif task == "quotation":
                metrics = scorer.score_quotations(questions)
            elif task == "squad":
                metrics = scorer.score_likelihoods(questions)
            else:
                metrics = scorer.score_generations(questions)
            for metric in metrics:
                yield Score(
                    system=system,
                    measure=metric.name,
                    length=len(document.tokens),
                    depth=metric.depth,
                    value=metric.value,
                    reply=metric.reply,
                )


class _Metric(NamedTuple):
    """The fields of a ``Score`` that depend on the question."""

    name: str
    value: float
    depth: float | None = None
    reply: str = ""


class _ReferenceSummary(NamedTuple):
    """The original model's scorer, and the summary that it generated."""

    scorer: "_Scorer"
    tokens: Ids


@dataclass(frozen=True)
class _Scorer:
    """Scores one system, which has prefilled a document, on each kind of task."""

    model: PrefilledModel
    prompt_format: PromptFormat

    def score_generations(self, questions: Sequence[Question]) -> Iterator[_Metric]:
        """Score 1 for a greedy reply that holds the answer, and otherwise 0.

        Only a model without a chat template is given the reply's first words.
        """
        with_reply_prefix = not self.prompt_format.is_chat
        suffixes = [self._suffix(question, with_reply_prefix) for question in questions]

        def is_answered(index: int, reply: Ids) -> bool:
            return holds_answer(self._decode(reply), questions[index])

        replies = self.model.generate_until(suffixes, MAX_ANSWER_TOKENS, is_answered)
        for question, reply in zip(questions, replies, strict=True):
            text = self._decode(reply)
            is_right = holds_answer(f"{text} ", question)  # the space ends the last word
            yield _Metric(question.task, float(is_right), question.depth, text)

    def score_quotations(self, questions: Sequence[Question]) -> Iterator[_Metric]:
        """Score the share of the target before the first error, and the teacher-forced accuracy."""
        suffixes = [self._suffix(question) for question in questions]
        targets = [list(question.target) for question in questions]
        predictions = self.model.forced_argmax(suffixes, targets)
        for question, predicted in zip(questions, predictions, strict=True):
            before_error = shared_length(predicted, question.target) / len(predicted)
            accuracy = float(np.equal(predicted, question.target).mean())
            yield _Metric(question.task, before_error, question.depth)
            yield _Metric("quotation, prompted", accuracy, question.depth)

    def score_likelihoods(self, questions: Sequence[Question]) -> Iterator[_Metric]:
        """Score the target's negative log-likelihood, summed over its tokens."""
        for question in questions:
            target = list(question.target)
            logits = self.model.forced_logits(self._suffix(question), target).float().cpu()
            loss = F.cross_entropy(logits, torch.tensor(target), reduction="sum")
            yield _Metric("squad loss", float(loss), question.depth)

    def summarize(self, question: Question) -> Ids:
        """Return the greedy reply to a request for a summary."""
        suffixes = [self._suffix(question)]
        return self.model.generate_until(suffixes, MAX_SUMMARY_TOKENS, never_stop)[0]

    def score_summary(self, question: Question, reference: _ReferenceSummary) -> Iterator[_Metric]:
        """Score the KL along the original's summary, and the repetition in this system's own."""
        if self is reference.scorer:
            summary = reference.tokens
            kl = 0.0
        else:
            suffix = self._suffix(question)
            actual = self.model.forced_logits(suffix, reference.tokens)
            expected = reference.scorer.model.forced_logits(suffix, reference.tokens)
            summary = self.summarize(question)
            kl = compare_logits(actual, expected, torch.tensor(reference.tokens)).kl
        yield _Metric("summary KL", kl)
        yield _Metric("summary repeats", repeated_share(summary), reply=self._decode(summary))

    def _suffix(self, question: Question, with_reply_prefix: bool = True) -> Ids:
        """Return the tokens that follow the document in the question's prompt."""
        suffix = self.prompt_format.suffix(question.text)
        return suffix + list(question.reply_prefix) if with_reply_prefix else suffix

    def _decode(self, ids: Ids) -> str:
        return self.prompt_format.tokenizer.decode(ids, skip_special_tokens=True)


def holds_answer(reply: str, question: Question) -> bool:
    """Return whether the reply holds one of the answers as a whole word, in either case.

    A character must follow the answer, since a reply that is still growing may extend the word.
    """
    answers = "|".join(map(re.escape, question.answers))
    return bool(re.search(rf"\b({answers})\W", reply, re.IGNORECASE))


def repeated_share(tokens: Ids) -> float:
    """Return the share of the n-grams that repeat an earlier one, as in a reply that loops."""
    grams = [tuple(tokens[i : i + NGRAM]) for i in range(len(tokens) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def mean_scores(scores: Sequence[Score]) -> dict[tuple[str, int], dict[str, Estimate]]:
    """Return each system's mean score, for each (measure, document length)."""
    values: dict[tuple[str, int], dict[str, list[float]]] = {}
    for score in scores:
        by_system = values.setdefault((score.measure, score.length), {})
        by_system.setdefault(score.system, []).append(score.value)
    return {
        key: {system: Estimate.of(samples) for system, samples in by_system.items()}
        for key, by_system in values.items()
    }
