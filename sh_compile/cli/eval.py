"""``sh-compile eval``: quality against bytes, and answers to questions."""

import itertools
import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from torch import nn

from ..compiler import CompileOptions
from ..evaluation import plots
from ..evaluation.facts import plant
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
from . import tasks
from .options import compile_options, load_options, passage_length
from .text import read_text

RESULTS_FILE = FileKind.of_json(
    "a result of eval", lambda content: content.keys() >= {"model", "passages", "results"}
)


def run(args: Namespace) -> None:
    text = read_text(args.text)
    questions = tasks.Tasks(args)
    for path in filter(None, [args.plot, args.plot_recall]):
        plots.check_can_plot(path)
    check_distinct([args.plot, args.plot_recall, args.json], [args.text, args.squad])
    if args.json not in (None, "-"):
        check_writable(args.json, RESULTS_FILE)
    is_folder = is_compiled_folder(args.model)
    model, candidates = _from_folder(args) if is_folder else _from_original(args)

    first = candidates[0].lm.engine
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
    length = passage_length(args, first.layout.mean_budget, first.bounds.longest)
    passages = cut_passages(tokenizer, text, length, args.passages, shorten=not args.length)
    length = passages.shape[1]
    wanted = math.ceil(args.facts / 2)
    carriers = cut_passages(tokenizer, text, length, wanted or 1)
    quizzes = [plant(carriers[seed % len(carriers)], tokenizer, seed) for seed in range(wanted)]
    exams = questions.prepare(model, candidates, tokenizer, text, length)
    with stage(f"Measuring {len(candidates)} settings") as advance:
        results = evaluate(as_decoder(model), candidates, passages, quizzes, advance)
    marks = tasks.take(exams) if exams else []

    title = f"{args.model}: {len(passages)} passages of {length} tokens, {2 * len(quizzes)} facts"
    content = {"model": args.model, "length": length, "passages": len(passages)}
    content |= {"facts": 2 * len(quizzes), "results": list(map(asdict, results))}
    tables = f"{title}\n{table(results)}"
    if marks:
        content["answers"] = list(map(asdict, marks))
        tables = f"{tables}\n\n{tasks.table(marks)}"
    print(json.dumps(content, indent=1) if args.json == "-" else tables)
    if args.json not in (None, "-"):
        write_json(args.json, content, RESULTS_FILE)
    if args.plot:
        plots.plot_quality(results, title, args.plot)
        say(f"Wrote {args.plot}")
    if args.plot_recall:
        plots.plot_recall(marks, args.model, args.plot_recall)
        say(f"Wrote {args.plot_recall}")


def _from_original(args: Namespace) -> tuple[nn.Module, list[Candidate]]:
    """Load the original model, and compile it for each combination of the settings."""
    budgets, policies, bits = (
        [value for values in given for value in values] if given else [None]
        for given in (args.budget, args.policy, args.kv_bits)
    )
    grid = list(itertools.product(budgets, policies, bits))
    settings = [
        CompileOptions.checked(
            **compile_options(args, budget=budget, policy=policy, kv_bits=kv_bits, backend="eager")
        )
        for budget, policy, kv_bits in grid
    ]
    program = analyse_original(args.model, load_options(args))
    candidates = []
    with stage("Inserting the caches and verifying") as advance:
        for (budget, policy, _), setting in zip(grid, settings, strict=True):
            lm = build_model(program, setting)
            name = budget or round(lm.engine.layout.mean_budget)
            name = ":".join(map(str, name)) if isinstance(name, list) else str(name)
            candidates.append(Candidate(name, policy or "merge", lm))
            advance(len(candidates), len(grid))
    return program.source, candidates


def _from_folder(args: Namespace) -> tuple[nn.Module, list[Candidate]]:
    """Open a saved or exported folder, and load the original model that it was made from."""
    options = load_options(args)
    lm = open_budgeted(args.model, options)
    if lm.engine.runner.optional_io.sources:
        raise ValueError(f"{args.model} is an encoder-decoder, but eval needs a decoder")
    source = args.reference or read_manifest(args.model).source
    if not source:
        raise ValueError(f"{args.model} does not name its original model: give --reference")
    model = load_original(source, options)
    try:
        assert_parity(
            model, lm, tolerance=0.5 if lm.report.kv_bits or lm.report.weight_bits else None
        )
    except (AssertionError, IndexError, RuntimeError) as error:
        raise ValueError(f"{source} is not the original of {args.model}: {error}") from error
    budget = str(round(lm.engine.layout.mean_budget))
    return model, [Candidate(budget, lm.report.policy, lm)]


def table(results: Sequence[Result]) -> str:
    measures = ["perplexity ratio", "KL", "top-1", "recall"]
    rows = [["budget", "policy", "bits", "cache", "smaller", *measures]]
    for r in results:
        size = format_bytes(r.cache_bytes), f"{results[0].cache_bytes / r.cache_bytes:.1f}x"
        cells = r.budget, r.policy, r.kv_bits, *size, r.perplexity_ratio, r.kl, r.top1, r.recall
        rows.append([str(cell or "-") for cell in cells])
    return format_table(rows)
