"""The long-context tasks of ``sh-compile eval``: which ones to run, and the table of scores.

A *task* is a kind of question about a long document, which is built from the user's text. A
*system* is one of the things compared: the original model, or a transformed one with its settings.
A *candidate* is such a transformed model. With *recall* it brings evicted text back into its cache,
and can take a document that is longer than the model's position limit.
"""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..evaluation.answers import FULL, Score, mean_scores, score_document
from ..evaluation.documents import TASKS, Document, build_documents
from ..evaluation.prefilled import prefill_with
from ..evaluation.prompts import PromptFormat, bos_ids
from ..evaluation.quality import Candidate, cut_passages
from ..evaluation.squad import read_squad, squad_documents
from ..progress import stage
from ..report import format_table

# The scores on one document. The models run only as it is iterated.
PendingScores = Iterator[Score]

RESERVED_POSITIONS = 256  # beside a document: for the chat template, a question and its answer
# The answers of these tasks are at no one place in the document, so --plot-recall cannot show them.
WITHOUT_DEPTH = {"count", "summary"}


class TaskSuite:
    """The tasks that the arguments ask for.

    It is made before the model is loaded, so that a mistake in the arguments is found at once.
    """

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.articles = read_squad(args.squad) if args.squad else []
        self.names = _task_names(args)

    def prepare(
        self,
        original: PreTrainedModel,
        candidates: Sequence[Candidate],
        *,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        default_length: int,
    ) -> list[PendingScores]:
        """Build all the documents from ``text``, and run no model yet.

        Only models with recall are asked about a document that exceeds the position limit.
        """
        if not (self.names or self.articles):
            return []
        prompt_format = PromptFormat(tokenizer)
        engine = candidates[0].lm.engine
        position_limit = engine.bounds.longest or sys.maxsize
        max_length = position_limit - RESERVED_POSITIONS
        if default_length > max_length:
            # A very small limit leaves no room for a document, so the shortening has a floor.
            shortened = max(max_length, RESERVED_POSITIONS)
            default_length = min(default_length, shortened)
        pending = []
        for length in self.args.task_lengths or [default_length]:
            names = self.names
            systems = {}
            if length <= max_length:
                systems[FULL] = prefill_with(original)  # with its full cache
            elif engine.layout.recall is None:
                raise ValueError(
                    f"questions about {length} tokens do not fit into this model's "
                    f"{engine.bounds.longest} positions: use fewer, or --recall"
                )
            else:  # the original cannot run, and a summary is scored against the original's
                names = [name for name in names if name != "summary"]
            for candidate in candidates:
                systems[candidate.name] = prefill_with(candidate.lm)
            for document in self._documents(names, prompt_format, text, length):
                pending.append(score_document(systems, prompt_format, document))
        return pending

    def _documents(
        self, names: list[str], prompt_format: PromptFormat, text: str, length: int
    ) -> Iterator[Document]:
        """Yield documents of ``length`` tokens: for the named tasks, and then for ``--squad``."""
        tokenizer = prompt_format.tokenizer
        cases = self.args.cases  # the number of questions for each task
        if names:
            num_bos = len(bos_ids(tokenizer))  # the prompt format brings its own
            passages = cut_passages(tokenizer, text, num_bos + length, self.args.passages)
            yield from build_documents(names, passages[:, num_bos:].tolist(), tokenizer, cases)
        if self.articles:
            yield from squad_documents(self.articles, prompt_format.encode, length, cases)


def _task_names(args: Namespace) -> list[str]:
    """Return the checked names of the synthetic tasks. Some flags imply the task ``facts``."""
    if args.tasks == ["all"]:
        names = list(TASKS)
    elif args.tasks:
        names = args.tasks
    elif args.recall or args.plot_recall or args.task_lengths:
        names = ["facts"]
    else:
        names = []
    unknown = sorted(set(names) - set(TASKS))
    if unknown:
        raise ValueError(f"unknown task {unknown[0]!r}: give all, or some of {', '.join(TASKS)}")
    if args.plot_recall and set(names) <= WITHOUT_DEPTH:
        raise ValueError("--plot-recall needs a task whose answer stands at some depth")
    return names


def run_tasks(pending: Sequence[PendingScores]) -> list[Score]:
    """Run the models on every document, under a progress bar, and return all the scores."""
    scores: list[Score] = []
    with stage(f"Asking about {len(pending)} documents") as advance:
        for done, document_scores in enumerate(pending, 1):
            scores.extend(document_scores)
            advance(done, len(pending))
    return scores


def format_scores(scores: Sequence[Score]) -> str:
    """Tabulate the mean scores: a row for each measure and length, a column for each system."""
    systems = list(dict.fromkeys(score.system for score in scores))
    rows = [["task", "tokens", *systems]]
    for (measure, length), by_system in mean_scores(scores).items():
        means = [str(by_system.get(system, "-")) for system in systems]
        rows.append([measure, str(length), *means])
    return format_table(rows)
