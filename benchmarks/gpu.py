"""The largest batch and its decode speed on one GPU, beside stock transformers.

    python benchmarks/gpu.py [--tokens 32768] [--budget 4096] [--kv-bits 8] [--profile]

The model is a random one of Llama-3-8B's shape, in bfloat16, so nothing is downloaded. Each system
prefills one prompt, copies its cache to as many rows as memory allows, and decodes greedily. Each
token is read on the CPU, as a server would read it.
"""

import argparse
import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, PreTrainedModel
from workload import LLAMA_3_8B

import sh_compile
from sh_compile.files import write_json

TINY = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
STOCK_STEPS = 16
WARM_UP_TOKENS = 512
PROFILED_KERNELS = 30

Decode = Callable[[Tensor], Tensor]  # ids [rows, 1] -> logits [rows, 1, vocabulary]


@dataclass(frozen=True)
class System:
    """A system that has prefilled the prompt."""

    start_batch: Callable[[int], Decode]  # copies the prompt's cache to so many rows
    row_bytes: int
    steps: int  # to be timed


@dataclass(frozen=True)
class Result:
    largest_batch: int
    step_seconds: float
    limit_seconds: float  # to read the weights and the batch's cache once

    @property
    def tokens_a_second(self) -> float:
        return self.largest_batch / self.step_seconds

    def __str__(self) -> str:
        return (
            f"largest batch {self.largest_batch}, {1000 * self.step_seconds:.1f} ms a step, "
            f"{self.tokens_a_second:.0f} tokens/s, "
            f"{self.limit_seconds / self.step_seconds:.0%} of the bandwidth limit"
        )


@contextlib.contextmanager
def timed(title: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    print(f"  {title}: {time.perf_counter() - start:.1f} s", flush=True)


def stock(model: PreTrainedModel, prompt: Tensor) -> System:
    """The prompt's cache waits on the CPU, where it takes no row's place."""
    model(prompt[:, :WARM_UP_TOKENS], logits_to_keep=1)
    with timed("prefill"):
        prefilled = model(prompt, logits_to_keep=1).past_key_values
    layers = [(layer.keys.cpu(), layer.values.cpu()) for layer in prefilled.layers]

    def start_batch(rows: int) -> Decode:
        cache = DynamicCache()
        for number, (keys, values) in enumerate(layers):
            shape = (rows, -1, -1, -1)
            cache.update(keys.cuda().expand(shape), values.cuda().expand(shape), number)
        return lambda ids: model(ids, past_key_values=cache).logits

    row_bytes = sum(keys.nbytes + values.nbytes for keys, values in layers)
    return System(start_batch, row_bytes, STOCK_STEPS)


def ours(
    model: PreTrainedModel, prompt: Tensor, budget: int, kv_bits: int | None
) -> tuple[System, System]:
    """Return ``lm(...)``, which only evicts, and the decoding of ``generate``, which recalls too.

    The timed steps are whole chunks, so they include their share of evictions.
    """
    with timed("transform"):
        lm = sh_compile.transform(model, budget, kv_bits=kv_bits)
    print(lm.report, flush=True)
    with timed("the first prefill, which compiles"):
        lm(prompt[:, : budget + 4 * lm.report.chunk], logits_to_keep=1)
    with timed("prefill"):
        prefilled = lm(prompt, logits_to_keep=1).cache

    def start_evicting(rows: int) -> Decode:
        cache = prefilled.select_rows([0] * rows)
        return lambda ids: lm(ids, cache=cache).logits

    def start_recalling(rows: int) -> Decode:
        cache = prefilled.select_rows([0] * rows)
        return lambda ids: lm.engine.decode(cache, ids[:, 0].tolist())[:, None]

    return (
        System(start_evicting, lm.report.cache_bytes, 2 * lm.report.chunk),
        System(start_recalling, lm.report.cache_bytes, lm.report.chunk),
    )


def seconds_a_step(system: System, rows: int, with_profile: bool) -> float:
    decode = system.start_batch(rows)
    ids = torch.arange(rows, device="cuda")[:, None]

    def take(steps: int) -> None:
        nonlocal ids
        for _ in range(steps):
            logits = decode(ids)
            ids = logits.argmax(-1)
            ids.tolist()
        if not logits.isfinite().all():
            raise RuntimeError("the logits are not finite")

    with timed("the first steps, which compile and capture"):
        take(3)
    start = time.perf_counter()
    take(system.steps)
    seconds = (time.perf_counter() - start) / system.steps
    print(f"  {rows} rows: {1000 * seconds:.1f} ms a step", flush=True)
    if with_profile:
        print_profile(take, system.steps // 2)
    return seconds


def print_profile(take: Callable[[int], None], steps: int) -> None:
    """Show the kernels in which the GPU spends so many steps."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        take(steps)
    kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
    total = sum(kernel.device_time_total for kernel in kernels)
    print(f"  {total / steps / 1000:7.2f} ms a step in all kernels")
    for kernel in kernels[:PROFILED_KERNELS]:
        milliseconds = kernel.device_time_total / steps / 1000
        print(f"  {milliseconds:7.2f} ms in {kernel.count / steps:6.1f} calls: {kernel.key[:120]}")


def measure(system: System, weight_bytes: int, most_rows: int, with_profile: bool) -> Result:
    """Start from the rows that the free memory could hold, and go down until all steps run."""
    release_memory()
    free, _ = torch.cuda.mem_get_info()
    rows = min(free // system.row_bytes, most_rows)
    while rows:
        try:
            seconds = seconds_a_step(system, rows, with_profile)
        except torch.OutOfMemoryError:
            print(f"  {rows} rows do not fit", flush=True)
        else:
            return Result(rows, seconds, (weight_bytes + rows * system.row_bytes) / bandwidth())
        rows -= max(rows // 50, 1)
        release_memory()
    raise MemoryError("not even one row fits")


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def bandwidth() -> float:
    """Return the memory's nominal bytes a second: two transfers a clock, across the whole bus."""
    device = torch.cuda.get_device_properties()
    return 2 * 1000 * device.memory_clock_rate * device.memory_bus_width / 8


def compare(ours: Result, stock: Result) -> None:
    batch = ours.largest_batch / stock.largest_batch
    speed = ours.tokens_a_second / stock.tokens_a_second
    slowness = ours.step_seconds / ours.limit_seconds
    print(f"largest batch: {batch:.2f} times stock's (target: at least 5)")
    print(f"tokens a second: {speed:.2f} times stock's (target: at least 4)")
    print(f"a step: {slowness:.2f} times the bandwidth limit (target: at most 1.5)")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="of the prompt")
    parser.add_argument("--budget", type=int, default=4096)
    parser.add_argument("--kv-bits", type=int, choices=(8, 4))
    parser.add_argument("--most-rows", type=int, default=4096)
    parser.add_argument("--profile", action="store_true", help="list the kernels' times too")
    parser.add_argument("--tiny", action="store_true", help="a tiny model, to test this script")
    parser.add_argument("--output", type=Path, help="a JSON file, written after each system")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU that torch can use")

    print(f"{torch.cuda.get_device_name()}, nominally {bandwidth() / 1e12:.2f} TB/s", flush=True)
    torch.manual_seed(0)
    config = LlamaConfig(**(TINY if args.tiny else LLAMA_3_8B), max_position_embeddings=131072)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = torch.randint(config.vocab_size, (1, args.tokens), device="cuda")
    table = model.get_input_embeddings().weight  # of which a step reads only a few rows
    weight_bytes = sum(weight.nbytes for weight in model.parameters() if weight is not table)

    results = {}

    def record(name: str, system: System, most_rows: int, with_profile: bool) -> None:
        results[name] = measure(system, weight_bytes, most_rows, with_profile)
        print(f"{name}: {results[name]}", flush=True)
        if args.output:
            write_json(args.output, {name: asdict(result) for name, result in results.items()})

    record("stock", stock(model, prompt), args.most_rows, with_profile=False)
    evicting, recalling = ours(model, prompt, args.budget, args.kv_bits)
    record("ours", evicting, args.most_rows, args.profile)
    compare(results["ours"], results["stock"])
    record("recalling", recalling, results["ours"].largest_batch, with_profile=False)
    compare(results["recalling"], results["stock"])


if __name__ == "__main__":
    main()
