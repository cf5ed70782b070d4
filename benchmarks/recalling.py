"""What the benchmarks of recall share: the model, and resumable results."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from quality import SMOL
from questions import Messages
from repliers import BudgetedReplier, FullReplier

import sh_compile
from sh_compile.integrations.hub import load_model, load_tokenizer

RESULTS = Path(__file__).resolve().parent / "results"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--budget", type=int, default=800)
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--part", choices=["tune", "report"], default="report")


class Recalling:
    """A model with its full cache, and the same with a budget and no other option."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.tokenizer = load_tokenizer(args.model)
        self.original = load_model(args.model, torch.float32)
        self.positions = self.original.config.max_position_embeddings

    @functools.cached_property
    def full(self) -> FullReplier:
        return FullReplier(self.original, self.tokenizer.eos_token_id)

    @functools.cached_property
    def ours(self) -> BudgetedReplier:
        args = self.args
        lm = sh_compile.transform(self.original, args.budget, weight_bits=args.weight_bits)
        return BudgetedReplier(lm, self.tokenizer.eos_token_id)

    def encode(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a text's ids, and each token's start and stop in its characters."""
        encoded = self.tokenizer(text, return_offsets_mapping=True, add_special_tokens=False)
        return np.array(encoded["input_ids"]), np.array(encoded["offset_mapping"])

    def count(self, text: str) -> int:
        return len(self.tokenizer.encode(text, add_special_tokens=False))

    def render(self, messages: Messages) -> str:
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages) + "\nAnswer:"
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )


class Results:
    """A file with a line for each case that has been measured."""

    def __init__(
        self, benchmark: str, args: argparse.Namespace, of_full_cache: bool = False
    ) -> None:
        setting = "full" if of_full_cache else f"{args.budget}.{args.weight_bits or 32}"
        name = f"{Path(args.model).name}.{setting}.{args.part}.jsonl"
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
