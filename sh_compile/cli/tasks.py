"""The part of ``sh-compile eval`` that asks questions."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ..evaluation.answers import FULL, Mark, averages, examine
from ..evaluation.documents import TASKS, documents
from ..evaluation.quality import Candidate, cut_passages
from ..evaluation.readers import Wording, opening_ids, reader_of
from ..evaluation.squad import read_squad, squad_documents
from ..report import format_table
from .display import stage

ASKING = 256  # positions for the template, a question and its answer


class Tasks:
    """Made before the model is loaded, so that a mistake in the arguments is found at once."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.articles = args, read_squad(args.squad) if args.squad else []
        implied = args.recall or args.plot_recall or args.task_lengths
        self.names = (
            list(TASKS) if args.tasks == ["all"] else args.tasks or ["facts"] * bool(implied)
        )
        for name in sorted(set(self.names) - set(TASKS)):
            raise ValueError(f"unknown task {name!r}: give all, or some of {', '.join(TASKS)}")
        if args.plot_recall and not set(self.names) - {"count", "summary"}:
            raise ValueError("--plot-recall needs a task whose answer stands at some depth")

    def marks(
        self, model: Any, candidates: Sequence[Candidate], tokenizer: Any, text: str, length: int
    ) -> list[Mark]:
        """Only a model that recalls is asked about a document past the position limit."""
        if not (self.names or self.articles):
            return []
        wording, args, work = Wording(tokenizer), self.args, []
        longest = candidates[0].lm.engine.bounds.longest
        for tokens in args.task_lengths or [
            min(length, longest - ASKING) if (longest or 0) > 2 * ASKING else length
        ]:
            opening = len(opening_ids(tokenizer))
            passages = cut_passages(tokenizer, text, tokens + opening, args.passages)[
                :, opening:
            ].tolist()
            systems = {c.name: reader_of(c.lm) for c in candidates}
            names = self.names
            if longest is None or tokens + ASKING <= longest:
                systems = {FULL: reader_of(model)} | systems
            elif candidates[0].lm.engine.layout.recall is None:
                raise ValueError(
                    f"questions about {tokens} tokens do not fit into this model's "
                    f"{longest} positions: use fewer, or --recall"
                )
            else:
                names = [name for name in names if name != "summary"]  # it needs the original's
            asked = list(documents(names, passages, tokenizer, args.cases))
            if self.articles:
                asked += squad_documents(self.articles, wording.encode, tokens, args.cases)
            work += [(systems, document) for document in asked]
        marks: list[Mark] = []
        with stage(f"Asking about {len(work)} documents") as advance:
            for done, (systems, document) in enumerate(work, 1):
                marks += examine(systems, wording, document)
                advance(done, len(work))
        return marks


def table(marks: Sequence[Mark]) -> str:
    systems = list(dict.fromkeys(mark.system for mark in marks))
    rows = [
        [measure, str(length), *(str(each.get(s, "-")) for s in systems)]
        for (measure, length), each in averages(marks).items()
    ]
    return format_table([["task", "tokens", *systems], *rows])
