"""What the benchmarks of recall share: the model, greedy replies, and resumable results."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from quality import SMOL
from questions import Messages

import sh_compile
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel
from sh_compile.runtime import Cache

RESULTS = Path(__file__).resolve().parent / "results"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--budget", type=int, default=800)
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--part", choices=["tune", "report"], default="report")


class Reply(NamedTuple):
    text: str
    first_spans: list[tuple[int, int]]  # those that were back when the reply began
    spans: list[tuple[int, int]]  # all that were back at any time


class Recalling:
    """A model with its full cache, and the same with a budget and no other option."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokenizer = load_tokenizer(args.model)
        self.original = load_model(args.model, torch.float32)

    @functools.cached_property
    def lm(self) -> BudgetedModel:
        return sh_compile.transform(
            self.original, self.args.budget, weight_bits=self.args.weight_bits
        )

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def render(self, messages: Messages) -> str:
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages) + "\nAnswer:"
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    def reply(self, prompt: np.ndarray, count: int, cache: Cache | None = None) -> Reply:
        """Return our greedy reply of at most ``count`` tokens."""
        engine = self.lm.engine
        cache = engine.prepare(cache, [prompt])
        ids = [int(engine.prefill(cache, [prompt]).argmax())]
        first_spans = cache.recalled[0]
        spans = set(first_spans)
        while len(ids) < count and ids[-1] != self.tokenizer.eos_token_id:
            ids.append(int(engine.decode(cache, [ids[-1]]).argmax()))
            spans.update(cache.recalled[0])
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return Reply(text, first_spans, sorted(spans))

    def full_reply(self, prompt: np.ndarray, count: int) -> str:
        """Return the original model's greedy reply."""
        tokens = torch.from_numpy(prompt)[None]
        ids = self.original.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
        )
        return self.tokenizer.decode(ids[0, len(prompt) :], skip_special_tokens=True)


class Results:
    """A file with a line for each case that has been measured."""

    def __init__(self, benchmark: str, args: argparse.Namespace) -> None:
        name = f"{Path(args.model).name}.{args.budget}.{args.weight_bits or 32}.{args.part}.jsonl"
        self.path = RESULTS / benchmark / name
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        self.known = dict(map(json.loads, lines))

    def get(self, case: str, measure: Callable[[], Any]) -> Any:
        if case not in self.known:
            self.known[case] = measure()
            with self.path.open("a", encoding="utf-8") as file:
                print(json.dumps([case, self.known[case]]), file=file)
        return self.known[case]


def mean_and_error(values: Sequence[float]) -> str:
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else 0
    return f"{statistics.fmean(values):.2f} ± {error:.2f}"
