"""``sh-compile eval``: compare transformed models with the original, on the user's own text."""

import itertools
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compiler import CompileOptions
from ..evaluation import plots
from ..evaluation.needles import NEEDLES_PER_SAMPLE, NeedleSample, insert_needles
from ..evaluation.quality import Candidate, Result, cut_passages, evaluate
from ..files import FileKind, check_distinct, check_writable, write_json
from ..frontend.hf.adapt import as_decoder
from ..integrations.factory import build_model
from ..integrations.hub import load_tokenizer
from ..layout.formats.folders import read_manifest
from ..loading import is_compiled_folder
from ..loading.with_torch import analyse_original, load_original, open_budgeted
from ..progress import say, stage
from ..report import format_bytes, format_table
from ..testing import assert_parity
from .options import compile_options, load_options, passage_length
from .tasks import TaskSuite, format_scores, run_tasks
from .text import read_text

T = TypeVar("T")

RESULTS_FILE = FileKind.of_json(
    "a result of eval", lambda content: content.keys() >= {"model", "passages", "results"}
)


def run(args: Namespace) -> None:
    # Whatever can be wrong with the arguments is found before a model runs.
    text = read_text(args.text)
    tasks = TaskSuite(args)
    _check_outputs(args)
    is_folder = is_compiled_folder(args.model)
    model, candidates = _from_folder(args) if is_folder else _from_original(args)

    engine = candidates[0].lm.engine
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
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
    scores = run_tasks(pending) if pending else []

    num_facts = NEEDLES_PER_SAMPLE * len(needle_samples)
    title = f"{args.model}: {len(passages)} passages of {length} tokens, {num_facts} facts"
    content = {
        "model": args.model,
        "length": length,
        "passages": len(passages),
        "facts": num_facts,
        "results": [asdict(result) for result in results],
    }
    tables = f"{title}\n{format_results(results)}"
    if scores:
        content["answers"] = [asdict(score) for score in scores]
        tables += f"\n\n{format_scores(scores)}"
    print(json.dumps(content, indent=1) if args.json == "-" else tables)
    if args.json not in (None, "-"):
        write_json(args.json, content, RESULTS_FILE)
    if args.plot:
        plots.plot_quality(results, title, args.plot)
        say(f"Wrote {args.plot}")
    if args.plot_recall:
        plots.plot_recall(scores, args.model, args.plot_recall)
        say(f"Wrote {args.plot_recall}")


def _check_outputs(args: Namespace) -> None:
    """Raise unless every output file can be written, and is no other output or input."""
    for path in (args.plot, args.plot_recall):
        if path:
            plots.check_can_plot(path)
    check_distinct([args.plot, args.plot_recall, args.json], [args.text, args.squad])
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
            lm = build_model(program, options)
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
        assert_parity(model, lm, tolerance=0.5 if is_quantized else None)
    except (AssertionError, IndexError, RuntimeError) as error:
        raise ValueError(f"{source} is not the original of {args.model}: {error}") from error
    budget = str(round(lm.engine.layout.mean_budget))
    return model, [Candidate(budget, lm.report.policy, lm)]


def format_results(results: Sequence[Result]) -> str:
    """Tabulate the results of ``evaluate``, of which the first is the full cache's."""
    measures = ["perplexity ratio", "KL", "top-1", "recall"]
    rows = [["budget", "policy", "bits", "cache", "smaller", *measures]]
    for result in results:
        cells = [
            result.budget,
            result.policy,
            result.kv_bits,
            format_bytes(result.cache_bytes),
            f"{results[0].cache_bytes / result.cache_bytes:.1f}x",
            result.perplexity_ratio,
            result.kl,
            result.top1,
            result.recall,
        ]
        rows.append([str(cell or "-") for cell in cells])
    return format_table(rows)
