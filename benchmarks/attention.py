"""The CPU's attention kernel on each kind of site, beside the plain one. See docs/kernels.md.

python benchmarks/attention.py

It fails if a kind takes more than TARGET times as long as the plain kernel on the same shapes.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sh_compile.backends.torch.kernels import load_kernels
from sh_compile.kernels import FUSED_ATTENTION
from sh_compile.kernels.operands import AttentionOperands
from sh_compile.ops.quantize import encode

TARGET = 1.25
LAYERS = 4  # each with a cache of its own, which is therefore not in the processor's nearest caches
POSITION = 2000  # of the step's first token


class Shape(NamedTuple):
    heads: int
    group: int
    width: int
    slots: int


SHAPES = {"SmolLM2-135M": Shape(3, 3, 64, 800), "Mistral-7B": Shape(8, 4, 128, 1024)}
Site = Callable[[], Tensor]


def plain_operands(shape: Shape, tokens: int, bits: int | None) -> AttentionOperands:
    """Return one row's operands under the default policy. The step's tokens fill the cache."""
    heads, group, width, slots = shape
    vectors = [torch.randn(1, heads, slots, width) for _ in range(2)]
    (keys, *key_scales), (values, *value_scales) = (
        encode(x, bits) if bits else [x] for x in vectors
    )
    key_positions = POSITION + tokens - slots + torch.arange(slots).int()
    return AttentionOperands(
        query=torch.randn(tokens, heads * group, width),
        query_positions=POSITION + torch.arange(tokens)[None],
        keys=[keys],
        values=[values],
        key_scales=key_scales,
        value_scales=value_scales,
        residuals=None,
        outliers=None,
        basis=None,
        key_positions=key_positions.repeat(1, heads, 1),
        bias=torch.rand(1, heads, slots),
        tables=[],
        tally=torch.rand(1, heads, slots, 1),
        weights=torch.rand(1, 1, tokens),
        fade=torch.rand(1, 1, 1, 1),
        score="score",
        scale=width**-0.5,
        bits=bits,
        window=None,
        span=None,
        below_uniform=False,
    )


def plain(given: AttentionOperands) -> Site:
    return lambda: FUSED_ATTENTION(*given)[0]


def ring(given: AttentionOperands) -> Site:
    """A step also reads the slots that it has displaced, which for one token lie dense."""
    tokens = given.query_positions.shape[1]
    slots = given.key_positions.shape[2]
    own = given.key_positions[:, :1].roll(slots // 3, 2)

    def with_displaced(runs: list[Tensor]) -> list[Tensor]:
        return [
            part
            for run in runs
            for part in (run, run[:, :, :tokens].transpose(1, 2).contiguous().transpose(1, 2))
        ]

    names = ("keys", "values", "key_scales", "value_scales")
    return plain(
        given._replace(
            **{name: with_displaced(getattr(given, name)) for name in names},
            key_positions=torch.cat([own, given.query_positions[:, None].int() - slots], 2),
            window=slots,
            **dict.fromkeys(("bias", "tally", "weights", "fade")),
        )
    )


def soft_cap(given: AttentionOperands) -> Site:
    return plain(given._replace(score="mul(tanh(score), 50.0)", scale=given.scale / 50))


def sinks(given: AttentionOperands) -> Site:
    """The kernel's part is the normalizer. Uncompiled ATen then takes off the sinks' share."""
    logits = torch.randn(given.query.shape[1])

    def site() -> Tensor:
        output, _, log_sum = FUSED_ATTENTION(*given)
        return output.mul_(log_sum.sub_(logits).sigmoid_().unsqueeze(-1))

    return site


def scissorhands(given: AttentionOperands) -> Site:
    return plain(given._replace(below_uniform=True, bias=None, fade=None))


def bloom_alibi(given: AttentionOperands) -> Site:
    slopes = 0.01 * torch.rand(given.query.shape[1])
    score = "add(score, mul(table(0, head), float(sub(add(key, 1), 1))))"
    return plain(given._replace(score=score, tables=[slopes]))


def mpt_alibi(given: AttentionOperands) -> Site:
    heads = given.query.shape[1]
    biases = 0.01 * torch.rand(heads, 1) * torch.arange(-4095, 1)
    score = "add(score, table(0, table(1, head), add(key, maximum(0, add(mul(query, -1), 4095)))))"
    return plain(given._replace(score=score, tables=[biases, torch.arange(heads)]))


KINDS = (plain, ring, soft_cap, sinks, scissorhands, bloom_alibi, mpt_alibi)


def best_seconds(layers: list[AttentionOperands], seconds: float) -> list[float]:
    """Return the least CPU time of a call for each kind. They take turns for so many seconds."""
    sites = [[kind(given) for given in layers] for kind in KINDS]
    best = [float("inf")] * len(KINDS)
    deadline = time.perf_counter() + seconds
    for turn in itertools.count():
        for number, of_kind in enumerate(sites):
            start = time.process_time()
            for site in of_kind:
                site()
            best[number] = min(best[number], (time.process_time() - start) / len(layers))
        if turn and time.perf_counter() > deadline:
            break
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each line of the table")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    load_kernels()
    names = [kind.__name__.replace("_", " ") for kind in KINDS[1:]]
    print(f"| heads of | cache | tokens | plain, µs | {' | '.join(names)} |")
    print("|---" * (4 + len(names)) + "|")
    worst = 0.0
    for model, bits, tokens in itertools.product(SHAPES, (None, 8), (1, 4, 128)):
        layers = [plain_operands(SHAPES[model], tokens, bits) for _ in range(LAYERS)]
        base, *others = best_seconds(layers, arguments.seconds)
        ratios = " | ".join(f"{seconds / base:.2f}" for seconds in others)
        cache = f"{bits} bits" if bits else "float32"
        print(f"| {model} | {cache} | {tokens} | {1e6 * base:.0f} | {ratios} |", flush=True)
        worst = max(worst, max(others) / base)
    if worst > TARGET:
        raise SystemExit(f"a kind takes {worst:.2f} times as long as the plain kernel")


if __name__ == "__main__":
    main()
