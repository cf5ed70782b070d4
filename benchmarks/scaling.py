"""How time and memory scale: with the prompt, the budget, the batch, the bits and the layers.

    python benchmarks/scaling.py [--only SECTION ...] [--plan FILE]

The sides of a comparison take turns, so that a slow minute of the machine slows both.
"""

import argparse
import functools
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
import transformers
from speed import HERE, WORKLOADS
from systems import peak_bytes, through_generate, timed
from workload import load

import sh_compile
from sh_compile.compiler import CompileOptions, Program, analyse
from sh_compile.integrations.factory import build_model
from sh_compile.integrations.generate import CACHE

STANDARD = WORKLOADS["standard"]
BACK_ENDS = ("torch", "onnx")
TURN = 8  # steps


@functools.cache
def program() -> Program:
    return analyse(load(STANDARD)).repacked()


def build(
    back_end: str, budget: int | str, bits: int | None = None
) -> transformers.PreTrainedModel:
    lm = build_model(program(), CompileOptions.checked(budget, kv_bits=bits, recall=False))
    if back_end == "onnx":
        with tempfile.TemporaryDirectory() as folder:
            sh_compile.export_onnx(lm, folder)
            return sh_compile.load_onnx(folder)
    return lm


def ids(rows: int, length: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(100, 20_000, (rows, length)))


class Decoding:
    """A batch that has prefilled its prompts, and takes a turn in ``generate`` when called."""

    def __init__(
        self, lm: transformers.PreTrainedModel, lengths: list[int], copies: int = 1
    ) -> None:
        self.lm = lm
        self.tokens = ids(len(lengths), max(lengths) + 1)
        self.mask = torch.arange(max(lengths) + 1) >= max(lengths) - torch.tensor(lengths)[:, None]
        self.cache = lm(self.tokens[:, :-1], self.mask[:, :-1], logits_to_keep=1)[CACHE]
        if copies > 1:  # equal rows need to be prefilled only once
            self.cache = self.cache.select_rows([0] * copies)
            self.tokens = self.tokens.repeat(copies, 1)
            self.mask = self.mask.repeat(copies, 1)
        self(2)  # compiles

    def __call__(self, steps: int = TURN) -> float:
        start = time.perf_counter()
        self.tokens = self.lm.generate(
            self.tokens,
            attention_mask=self.mask.long(),
            max_new_tokens=steps,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=0,
            **{CACHE: self.cache},
        )
        self.mask = torch.nn.functional.pad(self.mask, (0, steps), value=True)
        return (time.perf_counter() - start) / steps


def compare(title: str, **sides: Decoding) -> None:
    """Print each side's mean milliseconds a step, and its ratio to the first side's."""
    turns = [[1000 * side() for side in sides.values()] for _ in range(STANDARD.steps // TURN)]
    means = dict(zip(sides, np.mean(turns, axis=0), strict=True))
    first = next(iter(means.values()))
    cells = (f"{name} {ms:.1f} ms ({ms / first:.2f})" for name, ms in means.items())
    print(f"{title}: {', '.join(cells)}", flush=True)


def short_prompt(args: argparse.Namespace) -> None:
    models = {"stock": load(STANDARD)} | {name: build(name, 4096) for name in BACK_ENDS}
    sides = {name: Decoding(model, [100] * 4) for name, model in models.items()}
    compare("100 tokens, budget 4096", **sides)


def unequal_rows(args: argparse.Namespace) -> None:
    for name in BACK_ENDS:
        lm = build(name, 800)
        # Past the second eviction, so that compiling it is not timed.
        equal = Decoding(lm, [988], 16)
        unequal = Decoding(lm, list(range(928, 1056, 8)))
        compare(f"batch 16, {name}", equal=equal, unequal=unequal)


def long_sequences(args: argparse.Namespace) -> None:
    for name in BACK_ENDS:
        lm = build(name, 800)
        twice = Decoding(lm, [1600], 4)
        eight_times = Decoding(lm, [6400], 4)
        compare(f"step time by length, {name}", twice=twice, eight_times=eight_times)


def bits_and_plans(args: argparse.Namespace) -> None:
    for name in BACK_ENDS:
        sides = {
            "float32": (800, None),
            "8-bit": (800, 8),
            "4-bit": (800, 4),
            "plan": (str(args.plan), None),
        }
        decodings = {}
        for side, (budget, bits) in sides.items():
            lm = build(name, budget, bits)
            decodings[side] = Decoding(lm, [max(lm.engine.budgets) + 160], 4)
        compare(f"budget 800, {name}", **decodings)


def in_a_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prefill_a_prompt(back_end: str, length: int) -> tuple[float, int]:
    config = transformers.LlamaConfig(
        vocab_size=20_000,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=131072,
    )
    lm = sh_compile.transform(transformers.LlamaForCausalLM(config), 512, recall=False)
    with tempfile.TemporaryDirectory() as folder:
        if back_end == "onnx":
            sh_compile.export_onnx(lm, folder)
            lm = sh_compile.load_onnx(folder)
        generate = through_generate(lm).generate
        timed(generate, ids(1, 400).numpy(), 2)
        peak_bytes("cpu")
        return timed(generate, ids(1, length).numpy(), 2)[0], peak_bytes("cpu")


def long_prompts(args: argparse.Namespace) -> None:
    for name in BACK_ENDS:
        for length in (4000, 40_000):
            seconds, peak = in_a_fresh_process(prefill_a_prompt, name, length)
            print(f"{length} tokens, {name}: {seconds:.2f} s, peak {peak / 1e6:.0f} MB", flush=True)


SECTIONS = (short_prompt, unequal_rows, long_sequences, bits_and_plans, long_prompts)

if __name__ == "__main__":
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--plan", default=HERE / "plan-800.json", help="with a mean of 800 slots")
    args = parser.parse_args()
    with torch.no_grad():
        for name in args.only:
            sections[name](args)
