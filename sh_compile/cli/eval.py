"""``sh-compile eval``: compare transformed models with the original, on the user's text or chats.

A *candidate* is the model as transformed with one setting: a budget, a policy and a number of bits.
A *passage* is a piece of ``--text`` that is measured on. A *needle*, or *fact*, is a made-up
sentence that is planted in a passage and asked for at its end. *Recall* brings evicted text back
into the cache.
"""

import itertools
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compiler import CompileOptions
from ..evaluation import plots
from ..evaluation.answers import Score
from ..evaluation.chats import ChatComparison
from ..evaluation.needles import NEEDLES_PER_SAMPLE, NeedleSample, insert_needles
from ..evaluation.quality import Candidate, Result, cut_passages, evaluate
from ..files import FileKind, check_distinct, check_writable, write_json
from ..frontend.hf.adapt import as_decoder
from ..integrations.factory import build_model
from ..integrations.hub import load_tokenizer
from ..integrations.tokenizing import TransformersTokenizer
from ..layout.formats.folders import read_manifest
from ..loading import is_compiled_folder
from ..loading.with_torch import analyse_original, load_original, open_budgeted
from ..progress import say, stage
from ..report import format_bytes, format_table
from ..testing import assert_parity
from .eval_chats import encode_chats, format_chats, read_chats, run_chats
from .options import compile_options, load_options, passage_length
from .tasks import TaskSuite, format_scores, run_tasks
from .text import read_text

T = TypeVar("T")

RESULTS_FILE = FileKind.of_json(
    "a result of eval",
    lambda content: any(
        content.keys() >= keys for keys in ({"model", "passages", "results"}, {"model", "chats"})
    ),
)
# A quantized folder's logits may be this far from its original's, as a share of the largest logit.
QUANTIZED_TOLERANCE = 0.5
# The flags that mean nothing without --text, by their names in the parsed arguments.
FOR_TEXT = "length", "tasks", "task_lengths", "squad", "plot", "plot_recall"


def run(args: Namespace) -> None:
    # Whatever can be wrong with the arguments is found before a model runs.
    _check_inputs(args)
    text = None if args.text is None else read_text(args.text)
    chats = [] if args.chats is None else read_chats(args.chats)
    tasks = TaskSuite(args)
    _check_outputs(args)
    is_folder = is_compiled_folder(args.model)
    model, candidates = _from_folder(args) if is_folder else _from_original(args)
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
    if chats:
        chat_tokenizer = TransformersTokenizer(tokenizer)
        comparison = ChatComparison(model, candidates, chat_tokenizer, args.max_new_tokens)
        encoded_chats = encode_chats(comparison, chats, args.chats)

    content: dict[str, Any] = {"model": args.model}
    sections = []
    on_text = None
    if text is not None:
        on_text = _measure_text(args, text, tasks, model, candidates, tokenizer=tokenizer)
        content |= on_text.as_json()
        sections.append(on_text.as_tables())
    if chats:
        replies = run_chats(comparison, encoded_chats)
        content["chats"] = [asdict(result) for result in replies]
        sections.append(format_chats(replies, args.model, comparison.bounds.longest))

    print(json.dumps(content, indent=1) if args.json == "-" else "\n\n".join(sections))
    if args.json not in (None, "-"):
        write_json(args.json, content, RESULTS_FILE)
    if on_text is not None:
        _plot(args, on_text)


@dataclass(frozen=True)
class _TextResults:
    """All that has been measured on ``--text``."""

    model: str
    length: int  # of a passage, in tokens
    passages: int
    facts: int  # planted in the passages
    results: list[Result]  # the full cache's, and then one for each setting
    scores: list[Score]  # on the questions of the tasks

    @property
    def title(self) -> str:
        return f"{self.model}: {self.passages} passages of {self.length} tokens, {self.facts} facts"

    def as_json(self) -> dict[str, Any]:
        content = {
            "length": self.length,
            "passages": self.passages,
            "facts": self.facts,
            "results": [asdict(result) for result in self.results],
        }
        if self.scores:
            content["answers"] = [asdict(score) for score in self.scores]
        return content

    def as_tables(self) -> str:
        tables = f"{self.title}\n{format_results(self.results)}"
        return f"{tables}\n\n{format_scores(self.scores)}" if self.scores else tables


def _measure_text(
    args: Namespace,
    text: str,
    tasks: TaskSuite,
    model: PreTrainedModel,
    candidates: list[Candidate],
    *,
    tokenizer: PreTrainedTokenizerBase,
) -> _TextResults:
    """Compare the candidates with the original on passages of the text, and on the tasks."""
    engine = candidates[0].lm.engine
    length = passage_length(args, engine.layout.mean_budget, engine.bounds.longest)
    passages = cut_passages(tokenizer, text, length, args.passages, shorten=not args.length)
    length = passages.shape[1]
    needle_samples = _needle_samples(tokenizer, text, length, args.facts)
    pending = tasks.prepare(
        model, candidates, tokenizer=tokenizer, text=text, default_length=length
    )

    with stage(f"Measuring {len(candidates)} settings") as advance:
        original = as_decoder(model)
        results = evaluate(original, candidates, passages, needle_samples, progress=advance)
    return _TextResults(
        model=args.model,
        length=length,
        passages=len(passages),
        facts=NEEDLES_PER_SAMPLE * len(needle_samples),
        results=results,
        scores=run_tasks(pending) if pending else [],
    )


def _plot(args: Namespace, on_text: _TextResults) -> None:
    if args.plot:
        plots.plot_quality(on_text.results, on_text.title, args.plot)
        say(f"Wrote {args.plot}")
    if args.plot_recall:
        plots.plot_recall(on_text.scores, args.model, args.plot_recall)
        say(f"Wrote {args.plot_recall}")


def _check_inputs(args: Namespace) -> None:
    """Raise unless there is something to measure on, and a text for each flag that needs one."""
    if args.text is None and args.chats is None:
        raise ValueError("eval needs something to measure on: give --text, --chats or both")
    if args.text == args.chats == "-":
        raise ValueError("only one of --text and --chats can be standard input")
    if args.text is not None:
        return
    for name in FOR_TEXT:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --text")


def _check_outputs(args: Namespace) -> None:
    """Raise unless every output file can be written, and is no other output or input."""
    for path in (args.plot, args.plot_recall):
        if path:
            plots.check_can_plot(path)
    check_distinct([args.plot, args.plot_recall, args.json], [args.text, args.chats, args.squad])
    if args.json not in (None, "-"):
        check_writable(args.json, RESULTS_FILE)


def _needle_samples(
    tokenizer: PreTrainedTokenizerBase, text: str, length: int, num_needles: int
) -> list[NeedleSample]:
    """Return enough samples for ``num_needles``. A short text lends a passage to several."""
    count = math.ceil(num_needles / NEEDLES_PER_SAMPLE)
    haystacks = cut_passages(tokenizer, text, length, max(count, 1))
    return [
        insert_needles(haystacks[seed % len(haystacks)], tokenizer, seed) for seed in range(count)
    ]


def _from_original(args: Namespace) -> tuple[PreTrainedModel, list[Candidate]]:
    """Load the original model, and compile it for each combination of budget, policy and bits."""
    grid = list(
        itertools.product(_values(args.budget), _values(args.policy), _values(args.kv_bits))
    )
    all_options = []
    for budget, policy, kv_bits in grid:
        given = compile_options(
            args, budget=budget, policy=policy, kv_bits=kv_bits, backend="eager"
        )
        all_options.append(CompileOptions.checked(**given))

    program = analyse_original(args.model, load_options(args))
    candidates = []
    with stage("Inserting the caches and verifying") as advance:
        for (budget, policy, _), options in zip(grid, all_options, strict=True):
            lm = build_model(program, options, trust_remote_code=args.trust_remote_code)
            if isinstance(budget, list):
                label = ":".join(map(str, budget))
            else:
                label = str(budget or round(lm.engine.layout.mean_budget))
            candidates.append(Candidate(label, policy or "merge", lm))
            advance(len(candidates), len(grid))
    return program.source, candidates


def _values(flag: list[list[T]] | None) -> list[T | None]:
    """Flatten a flag's comma-separated lists. An absent flag gives [None], for the default."""
    if not flag:
        return [None]
    return [value for values in flag for value in values]


def _from_folder(args: Namespace) -> tuple[PreTrainedModel, list[Candidate]]:
    """Open a saved or exported folder, and load the original model that it was made from."""
    options = load_options(args)
    lm = open_budgeted(args.model, options)
    if lm.engine.runner.optional_io.sources:
        raise ValueError(f"{args.model} is an encoder-decoder, but eval needs a decoder")
    source = args.reference or read_manifest(args.model).source
    if not source:
        raise ValueError(f"{args.model} does not name its original model: give --reference")
    model = load_original(source, options)
    is_quantized = lm.report.kv_bits or lm.report.weight_bits
    try:
        assert_parity(model, lm, tolerance=QUANTIZED_TOLERANCE if is_quantized else None)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise ValueError(f"{source} is not the original of {args.model}: {error}") from error
    budget = str(round(lm.engine.layout.mean_budget))
    return model, [Candidate(budget, lm.report.policy, lm)]


def format_results(results: Sequence[Result]) -> str:
    """Tabulate the results of ``evaluate``, of which the first is the full cache's."""
    measures = ["perplexity ratio", "KL", "top-1", "facts"]
    rows = [["budget", "policy", "bits", "recall", "cache", "smaller", *measures]]
    for result in results:
        cells = [
            result.budget,
            result.policy,
            result.kv_bits,
            {True: "on", False: "off", None: None}[result.with_recall],
            format_bytes(result.cache_bytes),
            f"{results[0].cache_bytes / result.cache_bytes:.1f}x",
            result.perplexity_ratio,
            result.kl,
            result.top1,
            result.recall,  # the column "facts": the share of needles that were found
        ]
        rows.append([str(cell or "-") for cell in cells])
    return format_table(rows)
