"""What this machine allows: its bandwidth and GEMM rate, and the work that a workload needs."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from workload import Workload, load


class Machine(NamedTuple):
    bandwidth: float  # bytes read in a second
    flops: float  # floating-point operations in a second


class Limit(NamedTuple):
    """The roofline of a workload: the best that any system could do."""

    step_seconds: float
    prefill_tokens_per_second: float


def best_seconds(function: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        float(function().flatten()[0])  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def measure_machine(device: str, threads: int) -> Machine:
    """Time the sum of a large tensor, and a large matmul."""
    torch.set_num_threads(threads)
    dtype, side = (torch.float32, 1536) if device == "cpu" else (torch.bfloat16, 8192)
    large = torch.ones(2**28, dtype=dtype, device=device)
    square = torch.ones(side, side, dtype=dtype, device=device)
    return Machine(
        bandwidth=large.nbytes / best_seconds(large.sum),
        flops=2 * side**3 / best_seconds(lambda: square @ square),
    )


@functools.cache
def _shapes(work: Workload) -> torch.nn.Module:
    return load(replace(work, device="meta"))


def best_possible(
    work: Workload,
    machine: Machine,
    *,
    bits: int | None = None,
    cache_bits: int | None = None,
) -> Limit:
    """Return the limit of decode and of prefill, with a cache of the workload's budget.

    A step must read every weight and the cache once. A prompt token needs two operations for each
    weight of the layers, and four for each number of the keys that each query head attends to.
    """
    model = _shapes(work)
    config = model.config
    head = model.get_output_embeddings().weight
    tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)} | {head}
    layers = sum(weight.numel() for weight in model.parameters() if weight not in tables)
    heads = config.num_attention_heads
    kv_width = config.hidden_size * getattr(config, "num_key_value_heads", heads) // heads
    cache = 2 * work.batch * work.budget * kv_width * config.num_hidden_layers
    slots = work.budget * (1 - work.budget / work.prompt / 2)  # on average over the prompt
    operations = 2 * layers + 4 * slots * config.hidden_size * config.num_hidden_layers
    own = 8 * head.element_size()
    weight_bits = layers * (bits or own) + head.numel() * max(bits or own, 8)
    read = (weight_bits + cache * (cache_bits or own)) / 8
    return Limit(read / machine.bandwidth, machine.flops / operations)
