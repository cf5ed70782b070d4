"""The part of ``sh-compile eval`` that asks questions."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from ..evaluation.answers import FULL, Mark, averages, examine
from ..evaluation.documents import TASKS, Document, documents
from ..evaluation.quality import Candidate, cut_passages
from ..evaluation.readers import Wording, opening_ids, reader_of
from ..evaluation.squad import read_squad, squad_documents
from ..progress import stage
from ..report import format_table

Exam = Iterator[Mark]  # about one document; the work is done as the marks are taken

ASKING = 256  # positions for the template, a question and its answer


class Tasks:
    """Made before the model is loaded, so that a mistake in the arguments is found at once."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.articles = read_squad(args.squad) if args.squad else []
        implied = args.recall or args.plot_recall or args.task_lengths
        self.names = args.tasks or (["facts"] if implied else [])
        if self.names == ["all"]:
            self.names = list(TASKS)
        unknown = sorted(set(self.names) - set(TASKS))
        if unknown:
            raise ValueError(
                f"unknown task {unknown[0]!r}: give all, or some of {', '.join(TASKS)}"
            )
        if args.plot_recall and not set(self.names) - {"count", "summary"}:
            raise ValueError("--plot-recall needs a task whose answer stands at some depth")

    def prepare(
        self, model: Any, candidates: Sequence[Candidate], tokenizer: Any, text: str, length: int
    ) -> list[Exam]:
        """Only a model that recalls is asked about a document past the position limit."""
        if not (self.names or self.articles):
            return []
        wording = Wording(tokenizer)
        engine = candidates[0].lm.engine
        work = []
        most = (engine.bounds.longest or sys.maxsize) - ASKING
        for tokens in self.args.task_lengths or [min(length, max(most, ASKING))]:
            if tokens > most and engine.layout.recall is None:
                raise ValueError(
                    f"questions about {tokens} tokens do not fit into this model's "
                    f"{engine.bounds.longest} positions: use fewer, or --recall"
                )
            systems = {FULL: reader_of(model)} if tokens <= most else {}
            systems |= {c.name: reader_of(c.lm) for c in candidates}
            names = [name for name in self.names if name != "summary" or FULL in systems]
            asked = self._documents(names, wording, text, tokens)
            work += [examine(systems, wording, document) for document in asked]
        return work

    def _documents(
        self, names: list[str], wording: Wording, text: str, length: int
    ) -> Iterator[Document]:
        tokenizer = wording.tokenizer
        opening = len(opening_ids(wording.tokenizer))
        if names:
            passages = cut_passages(tokenizer, text, opening + length, self.args.passages)
            yield from documents(names, passages[:, opening:].tolist(), tokenizer, self.args.cases)
        if self.articles:
            yield from squad_documents(self.articles, wording.encode, length, self.args.cases)


def take(exams: Sequence[Exam]) -> list[Mark]:
    marks: list[Mark] = []
    with stage(f"Asking about {len(exams)} documents") as advance:
        for done, exam in enumerate(exams, 1):
            marks += exam
            advance(done, len(exams))
    return marks


def table(marks: Sequence[Mark]) -> str:
    systems = list(dict.fromkeys(mark.system for mark in marks))
    rows = [
        [measure, str(length), *(str(each.get(s, "-")) for s in systems)]
        for (measure, length), each in averages(marks).items()
    ]
    return format_table([["task", "tokens", *systems], *rows])
