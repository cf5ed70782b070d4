"""What the request loop costs beside the model: sampling, and the CPU's time for a token.

    python benchmarks/request_loop.py TEXT

For the time of a token, SmolLM2-135M's graphs are replaced by a stub that continues TEXT, so all
that is measured is ours: the scheduler or transformers' loop, recall's search, and the sampler.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import sh_compile
from sh_compile.generation import (
    FixedBatch,
    ReplyFactory,
    Request,
    Sampler,
    SamplingParams,
    Scheduler,
)
from sh_compile.generation.sampler import SamplingState
from sh_compile.integrations.hub import load_model, load_tokenizer
from sh_compile.integrations.model import BudgetedModel
from sh_compile.integrations.tokenizing import TransformersTokenizer
from sh_compile.runtime import Device, StepOutput

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HISTORIES = 2_000, 32_000
TOKENS = 400
ROUNDS = 5
# A name, the rows, the vocabulary, and the settings.
SAMPLING = [
    ("the server's default", 4, 49_152, {"top_k": 0}),
    ("a Session's default, top-k 50", 4, 49_152, {}),
    ("top-p 0.9", 1, 128_256, {"top_k": 0, "top_p": 0.9}),
]


def sampling_ms(rows: int, vocab_size: int, settings: dict[str, float]) -> float:
    logits = 3 * np.random.default_rng(0).standard_normal((rows, vocab_size), np.float32)
    params = SamplingParams(do_sample=True, **settings)
    states = [SamplingState(params) for _ in range(rows)]
    sampler = Sampler(Device())
    times = []
    for _ in range(200):
        start = time.perf_counter()
        sampler.sample(logits, states)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


class Stub:
    """Stands for a model's graphs. Its likeliest token is always the next one of ``reply``."""

    def __init__(self, lm: BudgetedModel, reply: list[int]) -> None:
        self.reply = reply
        self.logits = torch.zeros(2, lm.report.vocab_size)
        index = lm.engine.layout.index
        shape = (index.num_features, index.width) if index else ()
        self.features = torch.randn(lm.engine.layout.chunk, *shape)
        self.decode_times: list[float] = []
        lm.engine.runner.step = self.step
        lm.engine.runner.evict = lambda jobs: None

    def step(self, inputs, state) -> StepOutput:
        if inputs.tokens.shape[1] == 1:
            self.logits[0, inputs.tokens[0, 0]] = 0
            self.logits[0, self.reply[len(self.decode_times)]] = 1
            self.decode_times.append(time.perf_counter())
        return StepOutput(self.logits[: len(inputs.pick)], self.features[: inputs.tokens.size])


def token_ms(lm: BudgetedModel, reply: list[int], generate: Callable[[], object]) -> float:
    """Return the mean time between decode steps, since recall searches only at every fourth."""
    stub = Stub(lm, reply)
    generate()
    return 1000 * float(np.diff(stub.decode_times).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    for name, rows, vocab_size, settings in SAMPLING:
        print(f"{name}, {rows} x {vocab_size}: {sampling_ms(rows, vocab_size, settings):.2f} ms")

    tokenizer = TransformersTokenizer(load_tokenizer(SMOL))
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8"))
    ids = ids[len(ids) // 2 :]
    lm = sh_compile.transform(load_model(SMOL, torch.float32), 800, backend="eager")
    replies = ReplyFactory(lm.report.vocab_size, Device(), tokenizer)
    end = max(HISTORIES)

    def by_scheduler(history: int) -> None:
        scheduler = Scheduler(lm.engine, FixedBatch(lm.engine, lm.new_cache()), replies)
        params = SamplingParams(max_new_tokens=TOKENS, speculate=False)
        scheduler.add(Request(0, np.array(ids[end - history : end]), {0: params}))
        while scheduler.has_work:
            list(scheduler.step())

    def by_generate(history: int) -> None:
        prompt = torch.tensor([ids[end - history : end]])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None}
        lm.generate(prompt, attention_mask=torch.ones_like(prompt), **options)

    for name, loop in (("the scheduler", by_scheduler), ("generate", by_generate)):
        rounds = [
            [token_ms(lm, ids[end:], lambda n=n, loop=loop: loop(n)) for n in HISTORIES]
            for _ in range(ROUNDS)
        ]
        short, long = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(
            f"{name}: {short:.2f} ms a token after {HISTORIES[0]} tokens, and {long:.2f} ms after "
            f"{HISTORIES[1]} ({long / short:.2f} times)"
        )


if __name__ == "__main__":
    main()
