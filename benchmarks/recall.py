"""The answers of docs/recall.md, beside the full cache's, a short retrieved prompt's and KVzip's.

    python benchmarks/recall.py TEXT [TEXT ...] --squad FILE [--only SECTION ...] [--jobs N]

Documents are cut from past 40% of each text, and from the SQuAD file's articles after the tenth.
Each piece of work leaves a file in benchmarks/results/recall, and is skipped if that is there.
"""

import argparse
import functools
import json
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peers import python_for, run
from quality import GPT2, SMOL, paragraphs

from sh_compile import runtime
from sh_compile.cli.tasks import table
from sh_compile.cli.text import read_text
from sh_compile.compiler import CompileOptions, Program, analyse
from sh_compile.evaluation import plots
from sh_compile.evaluation.answers import FULL, REPLY, Mark, examine, holds_answer
from sh_compile.evaluation.documents import Document, documents
from sh_compile.evaluation.readers import Done, Ids, Reader, Wording, reader_of
from sh_compile.evaluation.squad import read_squad, squad_documents
from sh_compile.files import parse_json, write_json
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel
from sh_compile.runtime.recall import QUESTION
from sh_compile.runtime.tokens import TokenIds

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
# With the native kernels, which round the products' inputs too.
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
    "facts-100000": Section("facts", ["recall 800"], 100_000),
    "weights": Section("facts", [*QUANTIZED]),
    "360M": Section("facts", BUDGETS, model="HuggingFaceTB/SmolLM2-360M-Instruct"),
    "1.7B": Section("facts", BUDGETS, model="HuggingFaceTB/SmolLM2-1.7B-Instruct"),
    "gpt2": Section("facts", (FULL, "recall 160"), 900, GPT2),
    "gpt2-4000": Section("facts", ("recall 800", "recall 320"), model=GPT2),
    "kvzip": Section("facts", [KVZIP]),
}


class Bench:
    """One model, and the systems that are made of it."""

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.model = load_model(name, torch.float32).to(device)
        self.wording = Wording(load_tokenizer(name))
        self.ours = functools.cache(self._build)

    @functools.cached_property
    def program(self) -> Program:
        return analyse(self.model)

    def _build(self, system: str) -> BudgetedModel:
        settings = {"backend": "eager"} | (OURS | QUANTIZED)[system]
        return build_model(self.program, CompileOptions.checked(**settings))

    def reader(self, system: str) -> Callable[[Ids], Reader]:
        if system == RETRIEVED:
            return functools.partial(Retriever, self)
        return reader_of(self.model if system == FULL else self.ours(system))

    def kvzip(self, document: Document) -> list[Mark]:
        """kvpress needs another transformers, and so a process of its own."""
        questions = document.questions
        path = RESULTS / "kvzip.work"
        text = self.wording.tokenizer.decode(document.tokens)
        write_json(path, [self.name, text, [f"\n\n{q.text}" for q in questions], REPLY])
        replies = json.loads(run(python_for("kvpress"), HERE / "kvzip.py", path).splitlines()[-1])
        return [
            Mark(
                KVZIP,
                q.task,
                len(document.tokens),
                q.depth,
                float(holds_answer(f"{reply} ", q)),
                reply,
            )
            for q, reply in zip(questions, replies, strict=True)
        ]


class Retriever(Reader):
    """Ordinary retrieval: the original reads the spans that recall would, and nothing else."""

    def __init__(self, bench: Bench, document: Ids) -> None:
        self.bench = bench
        self.document = document

    def replies(self, endings: Sequence[Ids], most: int, done: Done) -> list[Ids]:
        return [
            self._short(ending).replies([ending], most, lambda _, ids, n=n: done(n, ids))[0]
            for n, ending in enumerate(endings)
        ]

    def logits(self, ending: Ids, reply: Ids) -> torch.Tensor:
        return self._short(ending).logits(ending, reply)

    def _short(self, ending: Ids) -> Reader:
        engine = self.bench.ours("recall 800").engine
        head = self.bench.wording.head
        prompt = np.array(self.document + ending)
        text = prompt[len(head) : -QUESTION]
        sequence = runtime.Sequence(TokenIds.of(text))
        places = engine.layout.recall.spans
        starts = engine.recaller.retriever.for_question(
            sequence, prompt[-QUESTION:], places
        ).values()
        spans = [text[start : start + engine.layout.recall.span] for start in sorted(starts)]
        return Reader(self.bench.model, head + np.concatenate(spans).tolist())


bench_for = functools.lru_cache(1)(Bench)


def documents_of(section: Section, args: argparse.Namespace) -> list[Document]:
    wording = Wording(load_tokenizer(section.model))
    length = section.length
    if section.task == "squad":
        return squad_documents(read_squad(args.squad)[10:], wording.encode, length, section.cases)
    texts = [paragraphs(read_text(path)) for path in args.texts]
    parts = [wording.encode(text[len(text) * 42 // 100 :][: 80 * length]) for text in texts]
    # A text that runs out is followed by the next.
    parts = [part + parts[(n + 1) % len(parts)] for n, part in enumerate(parts)]
    starts = range(0, min(map(len, parts)) - length, length)[:4]
    passages = [part[start : start + length] for start in starts for part in parts]
    return list(documents([section.task], passages, wording.tokenizer, section.cases))


class Job(NamedTuple):
    path: Path
    section: Section
    systems: Sequence[str]
    document: Document
    device: str

    def run(self) -> None:
        bench = bench_for(self.section.model, self.device)
        if self.systems == [KVZIP]:
            marks = bench.kvzip(self.document)
        else:
            systems = {system: bench.reader(system) for system in self.systems}
            marks = list(examine(systems, bench.wording, self.document))
        write_json(self.path, list(map(asdict, marks)))


def jobs_of(name: str, args: argparse.Namespace) -> Iterator[Job]:
    section = SECTIONS[name]
    apart = [section.systems] if section.task == "summary" else [[s] for s in section.systems]
    for number, document in enumerate(documents_of(section, args)):
        for systems in apart:
            path = RESULTS / f"{name}.{number}.{section.systems.index(systems[0])}.json"
            yield Job(path, section, systems, document, args.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+")
    parser.add_argument("--squad", required=True)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    jobs = {name: list(jobs_of(name, args)) for name in args.only}
    threads = [max(torch.get_num_threads() // args.jobs, 1)]
    with multiprocessing.get_context("spawn").Pool(
        args.jobs, torch.set_num_threads, threads
    ) as pool:
        pool.map(Job.run, [j for some in jobs.values() for j in some if not j.path.exists()], 1)
    marks = {
        name: [Mark(**m) for j in some for m in parse_json(j.path)] for name, some in jobs.items()
    }
    for name, some in marks.items():
        print(f"\n{name}, {SECTIONS[name].model}\n{table(some)}")
    by_length = [m for name in marks if name.startswith("facts") for m in marks[name]]
    if by_length := [m for m in by_length if m.system in (*USUAL[:2], "merge 800")]:
        plots.plot_recall(by_length, f"{SMOL}: planted facts", RESULTS / "recall.png")


if __name__ == "__main__":
    main()
