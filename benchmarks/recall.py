"""The answers of docs/recall.md, beside the full cache's, a short retrieved prompt's and KVzip's.

    python benchmarks/recall.py TEXT [TEXT ...] --squad FILE [--only SECTION ...] [--jobs N]

Documents are cut from past 42% of each text, and from the SQuAD file's articles after the tenth.
Each piece of work leaves a file in benchmarks/results/recall, and is skipped if that is there.
"""

import argparse
import functools
import json
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peers import python_for, run
from quality import GPT2, SMOL, paragraphs

from sh_compile import runtime
from sh_compile.cli.tasks import format_scores
from sh_compile.cli.text import read_text
from sh_compile.compiler import CompileOptions, Program, analyse
from sh_compile.evaluation import plots
from sh_compile.evaluation.answers import (
    FULL,
    MAX_ANSWER_TOKENS,
    Score,
    holds_answer,
    score_document,
)
from sh_compile.evaluation.documents import Document, build_documents
from sh_compile.evaluation.prefilled import Prefill, PrefilledModel, ShouldStop, prefill_with
from sh_compile.evaluation.prompts import Ids, PromptFormat
from sh_compile.evaluation.squad import read_squad, squad_documents
from sh_compile.files import parse_json, write_json
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results" / "recall"
RETRIEVED = "short prompt"
KVZIP = "KVzip"
OURS: dict[str, dict[str, Any]] = {
    "recall 800": {"budget": 800, "recall": True},
    "recall 320": {"budget": 320, "recall": True},
    "recall 160": {"budget": 160, "recall": True},
    "recall, 4 bits": {"budget": 576, "kv_bits": 4, "recall": True},
    "merge 800": {"budget": 800, "recall": False},
}
# With the native kernels, which quantize the matmuls' inputs too.
QUANTIZED = {
    f"{name}, 8-bit weights": OURS[name] | {"weight_bits": 8, "backend": "inductor"}
    for name in ("recall 800", "recall 320")
}
USUAL = (FULL, "recall 800", RETRIEVED)
BUDGETS = (FULL, "recall 800", "recall 320")


class Section(NamedTuple):
    task: str
    systems: Sequence[str] = USUAL
    length: int = 4000
    model: str = SMOL
    cases: int = 60


SECTIONS = {
    "facts": Section("facts", (*USUAL, "recall 320", "recall, 4 bits", "merge 800")),
    **{task: Section(task) for task in ("reworded", "look-alike", "quotation")},
    "chain": Section("chain", cases=24),
    "count": Section("count", USUAL[:2], cases=20),
    "squad": Section("squad", (*USUAL, "merge 800"), cases=80),
    "summary": Section("summary", (*USUAL[:2], "merge 800"), cases=4),
    "facts-100000": Section("facts", ["recall 800"], length=100_000),
    "weights": Section("facts", [*QUANTIZED]),
    "360M": Section("facts", BUDGETS, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "1.7B": Section("facts", BUDGETS, model="HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "gpt2": Section("facts", (FULL, "recall 160"), length=900, model=GPT2),
    "gpt2-4000": Section("facts", ("recall 800", "recall 320"), model=GPT2),
    "kvzip": Section("facts", [KVZIP]),
}


class Bench:
    """One model, and the systems that are made of it."""

    def __init__(self, name: str, device: str, by_ids: bool = False) -> None:
        self.name = name
        self.by_ids = by_ids
        self.model = load_model(name, torch.float32).to(device)
        self.prompt_format = PromptFormat(load_tokenizer(name))
        self.ours = functools.cache(self._build)

    @functools.cached_property
    def program(self) -> Program:
        program = analyse(self.model)
        if self.by_ids:
            vars(program)["retrieval_heads"] = None  # as if none had been found
        return program

    def _build(self, system: str) -> BudgetedModel:
        settings = {"backend": "eager"} | (OURS | QUANTIZED)[system]
        return build_model(self.program, CompileOptions.checked(**settings))

    def prefill(self, system: str) -> Prefill:
        if system == RETRIEVED:
            return functools.partial(ShortPromptModel, self)
        return prefill_with(self.model if system == FULL else self.ours(system))

    def kvzip(self, document: Document) -> list[Score]:
        """Score KVzip in a process of its own, since kvpress needs another transformers."""
        questions = document.questions
        path = RESULTS / "kvzip.work"
        text = self.prompt_format.tokenizer.decode(document.tokens)
        write_json(path, [self.name, text, [f"\n\n{q.text}" for q in questions], MAX_ANSWER_TOKENS])
        replies = json.loads(run(python_for("kvpress"), HERE / "kvzip.py", path).splitlines()[-1])
        return [
            Score(
                system=KVZIP,
                measure=question.task,
                length=len(document.tokens),
                depth=question.depth,
                value=float(holds_answer(f"{reply} ", question)),
                reply=reply,
            )
            for question, reply in zip(questions, replies, strict=True)
        ]


class ShortPromptModel(PrefilledModel):
    """Ordinary retrieval: the original model prefills only the spans that recall would choose."""

    def __init__(self, bench: Bench, document: Ids) -> None:
        self.bench = bench
        self.document = document

    def generate_until(
        self, suffixes: Sequence[Ids], max_new_tokens: int, should_stop: ShouldStop
    ) -> list[Ids]:
        def stops_alone(index: int, row: int, reply: Ids) -> bool:
            return should_stop(index, reply)

        replies = []
        for index, suffix in enumerate(suffixes):
            stops = functools.partial(stops_alone, index)
            replies += self._retrieve(suffix).generate_until([suffix], max_new_tokens, stops)
        return replies

    def forced_logits(self, suffix: Ids, target: Ids) -> torch.Tensor:
        return self._retrieve(suffix).forced_logits(suffix, target)

    def _retrieve(self, suffix: Ids) -> PrefilledModel:
        engine = self.bench.ours("recall 800").engine
        prompt = np.array(self.document + suffix)
        cache = engine.prepare(self._prefilled, [prompt], copy=True)
        engine.prefill(cache, [prompt])
        spans = [prompt[start:stop] for start, stop in cache.recalled[0]]
        prefix = self.bench.prompt_format.prefix
        return PrefilledModel(self.bench.model, prefix + np.concatenate(spans).tolist())

    @functools.cached_property
    def _prefilled(self) -> runtime.Cache:
        return PrefilledModel(self.bench.ours("recall 800"), self.document).cache


bench_for = functools.lru_cache(1)(Bench)


def documents_of(section: Section, args: argparse.Namespace) -> list[Document]:
    prompt_format = PromptFormat(load_tokenizer(section.model))
    length = section.length
    if section.task == "squad":
        return squad_documents(
            read_squad(args.squad)[10:], prompt_format.encode, length, section.cases
        )
    texts = [paragraphs(read_text(path)) for path in args.texts]
    parts = [prompt_format.encode(text[len(text) * 42 // 100 :][: 80 * length]) for text in texts]
    # A text that runs out is followed by the next.
    parts = [part + parts[(n + 1) % len(parts)] for n, part in enumerate(parts)]
    starts = range(0, min(map(len, parts)) - length, length)[:4]
    passages = [part[start : start + length] for start in starts for part in parts]
    return list(build_documents([section.task], passages, prompt_format.tokenizer, section.cases))


class Job(NamedTuple):
    path: Path
    section: Section
    systems: Sequence[str]
    document: Document
    device: str
    by_ids: bool

    def run(self) -> None:
        bench = bench_for(self.section.model, self.device, self.by_ids)
        if self.systems == [KVZIP]:
            scores = bench.kvzip(self.document)
        else:
            systems = {system: bench.prefill(system) for system in self.systems}
            scores = list(score_document(systems, bench.prompt_format, self.document))
        write_json(self.path, list(map(asdict, scores)))


def jobs_of(name: str, args: argparse.Namespace) -> Iterator[Job]:
    section = SECTIONS[name]
    apart = [section.systems] if section.task == "summary" else [[s] for s in section.systems]
    for number, document in enumerate(documents_of(section, args)):
        for systems in apart:
            search = "ids" if args.by_ids else "attention"
            path = RESULTS / f"{name}.{search}.{number}.{section.systems.index(systems[0])}.json"
            yield Job(path, section, systems, document, device=args.device, by_ids=args.by_ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--squad", required=True)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--by-ids", action="store_true", help="search without retrieval heads")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    jobs = {name: list(jobs_of(name, args)) for name in args.only}
    unfinished = [job for section in jobs.values() for job in section if not job.path.exists()]
    threads = max(torch.get_num_threads() // args.jobs, 1)
    context = multiprocessing.get_context("spawn")
    with context.Pool(args.jobs, initializer=torch.set_num_threads, initargs=[threads]) as pool:
        pool.map(Job.run, unfinished, chunksize=1)

    plotted = []
    for name, section_jobs in jobs.items():
        scores = [Score(**fields) for job in section_jobs for fields in parse_json(job.path)]
        print(f"\n{name}, {SECTIONS[name].model}\n{format_scores(scores)}")
        if name.startswith("facts"):
            plotted += [score for score in scores if score.system in (*USUAL[:2], "merge 800")]
    if plotted:
        plots.plot_recall(plotted, f"{SMOL}: planted facts", RESULTS / "recall.png")


if __name__ == "__main__":
    main()
