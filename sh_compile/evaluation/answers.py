"""Mark the answers that models give to questions about documents."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..runtime import shared_length
from .documents import Document, Question
from .quality import Estimate, compare
from .readers import Ids, Reader, Wording

REPLY, SUMMARY = 40, 128  # the most tokens of an answer, and of a summary
FULL = "full"  # the name of the original model's marks


@dataclass(frozen=True)
class Mark:
    system: str
    measure: str  # a task, or one of several figures that it gives
    length: int
    depth: float | None
    value: float
    reply: str = ""


@torch.no_grad()
def examine(
    systems: Mapping[str, Callable[[Ids], Reader]], wording: Wording, document: Document
) -> Iterator[Mark]:
    """For a summary, the first of the systems must be the original."""
    by_task = collections.defaultdict(list)
    summary = list[int]()
    for question in document.questions:
        by_task[question.task].append(question)
    for system, read in systems.items():
        exam = _Exam(read(wording.head + document.tokens), wording)
        for task, questions in by_task.items():
            if task == "summary":
                if not summary:
                    summary = exam.summarise(questions[0])
                    original = exam
                marked = exam.summaries(questions[0], summary, original)
            else:
                marked = {"quotation": exam.quotations, "squad": exam.losses}.get(
                    task, exam.answers
                )(questions)
            for measure, depth, value, reply in marked:
                yield Mark(system, measure, len(document.tokens), depth, value, reply)


Marked = Iterator[tuple[str, float | None, float, str]]  # the measure, depth, value and reply


@dataclass(frozen=True)
class _Exam:
    reader: Reader
    wording: Wording

    def answers(self, questions: Sequence[Question]) -> Marked:
        """1 for a reply that holds the answer. A base model is given the reply's opening."""
        endings = [self._ending(q, opened=not self.wording.is_chat) for q in questions]
        replies = self.reader.replies(
            endings, REPLY, lambda n, ids: holds_answer(self._text(ids), questions[n])
        )
        for q, reply in zip(questions, map(self._text, replies), strict=True):
            yield q.task, q.depth, float(holds_answer(f"{reply} ", q)), reply

    def quotations(self, questions: Sequence[Question]) -> Marked:
        """The share before the first wrong token, and the share right if each is corrected."""
        endings = list(map(self._ending, questions))
        expected = [list(q.expected) for q in questions]
        for q, guesses in zip(questions, self.reader.guesses(endings, expected), strict=True):
            yield q.task, q.depth, shared_length(guesses, q.expected) / len(guesses), ""
            yield "quotation, prompted", q.depth, float(np.equal(guesses, q.expected).mean()), ""

    def losses(self, questions: Sequence[Question]) -> Marked:
        """The answer's negative log-likelihood, summed over its tokens."""
        for q in questions:
            logits = self.reader.logits(self._ending(q), list(q.expected)).float().cpu()
            loss = torch.nn.functional.cross_entropy(
                logits, torch.tensor(q.expected), reduction="sum"
            )
            yield "squad loss", q.depth, float(loss), ""

    def summarise(self, question: Question) -> Ids:
        return self.reader.replies([self._ending(question)], SUMMARY, lambda *_: False)[0]

    def summaries(self, question: Question, summary: Ids, original: "_Exam") -> Marked:
        """How far the model is from the original along its summary, and whether its own loops."""
        own = summary
        kl = 0.0
        if self is not original:
            ending = self._ending(question)
            ours, theirs = (exam.reader.logits(ending, summary) for exam in (self, original))
            own = self.summarise(question)
            kl = compare(ours, theirs, torch.tensor(summary))[1]
        yield "summary KL", None, kl, ""
        yield "summary repeats", None, repeated_share(own), self._text(own)

    def _ending(self, question: Question, opened: bool = True) -> Ids:
        return self.wording.asking(question.text) + list(question.opening) * opened

    def _text(self, ids: Ids) -> str:
        return self.wording.tokenizer.decode(ids, skip_special_tokens=True)


def holds_answer(reply: str, question: Question) -> bool:
    """As a whole word, so something must follow it."""
    answers = "|".join(map(re.escape, question.answers))
    return bool(re.search(rf"\b({answers})\W", reply, re.IGNORECASE))


def repeated_share(tokens: Ids) -> float:
    """Of the 4-grams, those that have come before."""
    grams = [tuple(tokens[i : i + 4]) for i in range(len(tokens) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def averages(marks: Sequence[Mark]) -> dict[tuple[str, int], dict[str, Estimate]]:
    """For each measure and length, each system's mean."""
    values: dict[tuple[str, int], dict[str, list[float]]] = {}
    for m in marks:
        values.setdefault((m.measure, m.length), {}).setdefault(m.system, []).append(m.value)
    return {key: {s: Estimate.of(x) for s, x in each.items()} for key, each in values.items()}
