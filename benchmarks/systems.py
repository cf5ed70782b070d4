"""Run one system on one workload, in this process.

``speed.py`` runs this file in each system's own environment, so imports are made where needed.
A system is a function that loads a model and returns ``generate(prompts, steps, tick)``, which
calls ``tick`` each time that all rows have a new token.
"""

import contextlib
import itertools
import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from turns import Stages

RANDOM_8B = "random-8b"
Tick = Callable[[], None]
Generate = Callable[[np.ndarray, int, Tick], None]


@dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    prompt: int
    budget: int
    steps: int = 128
    device: str = "cpu"
    threads: int = 2
    text: str | None = None  # a file of token ids; by default the prompts are random
    grow_batch: bool = False  # afterwards, until the device's memory runs out

    def prompts(self, length: int) -> np.ndarray:
        if self.text is not None:
            return np.stack(
                [part[:length] for part in np.array_split(np.load(self.text), self.batch)]
            )
        return np.random.default_rng(0).integers(100, 20_000, (self.batch, length))


def load(work: Workload) -> Any:
    import torch
    import transformers

    torch.set_num_threads(work.threads)
    if work.model != RANDOM_8B:
        model = transformers.AutoModelForCausalLM.from_pretrained(work.model, dtype=torch.float32)
        return model.to(work.device)
    config = transformers.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131072,
    )  # fmt: skip
    with torch.device(work.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def through_generate(
    model: Any, context: Callable[[], Any] = contextlib.nullcontext, **options: Any
) -> Generate:
    import torch

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        def never(input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
            int(input_ids[0, -1])  # waits for the device
            tick()
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

        tokens = torch.from_numpy(prompts).to(model.device)
        with torch.no_grad(), context():
            model.generate(
                tokens, attention_mask=torch.ones_like(tokens),
                max_new_tokens=steps + 1, do_sample=False, eos_token_id=None, pad_token_id=0,
                stopping_criteria=[never], **options,
            )  # fmt: skip

    return generate


def stock(work: Workload, folder: str) -> Generate:
    return through_generate(load(work))


def static(work: Workload, folder: str) -> Generate:
    from transformers import CompileConfig

    config = CompileConfig(mode="default" if work.device == "cpu" else "reduce-overhead")
    config._compile_all_devices = True  # transformers would leave a CPU model uncompiled
    length = work.prompt + work.steps + 1
    options = {"cache_implementation": "static", "max_cache_len": length, "compile_config": config}
    return through_generate(load(work), **options)


def kvpress(work: Workload, folder: str) -> Generate:
    from kvpress import SnapKVPress

    model, press = load(work), SnapKVPress(compression_ratio=1 - work.budget / work.prompt)
    return through_generate(model, lambda: press(model))


def genai(work: Workload, folder: str) -> Generate:
    import onnxruntime_genai as og

    config = og.Config(folder)
    threads = {"session_options": {"intra_op_num_threads": work.threads}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = og.Model(config)

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        parameters, length = og.GeneratorParams(model), prompts.shape[1] + steps + 1
        options = {"max_length": length, "min_length": length, "batch_size": len(prompts)}
        options |= {"chunk_size": 256} if len(prompts) == 1 else {}  # it chunks only one row
        parameters.set_search_options(do_sample=False, **options)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompts.astype(np.int32))
        for _ in range(steps + 1):
            generator.generate_next_token()
            tick()

    return generate


def openvino(work: Workload, folder: str, cache_type: str = "f32") -> Generate:
    import openvino as ov
    import openvino_genai as og

    blocks, scheduler = work.budget // 32, og.SchedulerConfig()  # it evicts blocks of 32 tokens
    sizes = 32, 32 * max(blocks // 4, 1), 32 * blocks
    scheduler.use_cache_eviction = True
    scheduler.cache_eviction_config = og.CacheEvictionConfig(*sizes, og.AggregationMode.NORM_SUM)
    properties = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": cache_type}
    properties["INFERENCE_NUM_THREADS"] = work.threads
    pipeline = og.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        # Rows begin to decode while later ones are still read, so all get tokens to spare.
        spare = prompts.size // scheduler.max_num_batched_tokens + 2 * len(prompts)
        config = og.GenerationConfig(max_new_tokens=steps + 1 + spare, ignore_eos=True)
        rows = [pipeline.add_request(i, ov.Tensor(p[None]), config) for i, p in enumerate(prompts)]
        while not all(row.can_read() for row in rows):
            pipeline.step()
        tick()
        for _ in range(steps):
            pipeline.step()
            tick()
        assert all(row.get_status() == og.GenerationStatus.RUNNING for row in rows)
        for row in rows:
            row.cancel()
        while pipeline.has_non_finished_requests():
            pipeline.step()

    return generate


def openvino_8_bit(work: Workload, folder: str) -> Generate:
    return openvino(work, folder, "u8")


def ours_torch(work: Workload, folder: str) -> Generate:
    import sh_compile

    return through_generate(sh_compile.transform(load(work), work.budget, repack=True))


def ours_torch_recall(work: Workload, folder: str) -> Generate:
    import sh_compile

    return through_generate(sh_compile.transform(load(work), work.budget, repack=True, recall=True))


def ours_onnx(work: Workload, folder: str) -> Generate:
    import torch

    import sh_compile

    torch.set_num_threads(work.threads)
    return through_generate(sh_compile.load_onnx(folder))


ours_onnx_recall = ours_onnx  # the folder has the setting


def peak_bytes(device: str) -> int:
    """The peak since the last call: of the device's memory, or of the resident set (Linux)."""
    if device != "cpu":
        import torch

        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(status["VmHWM"].split()[0])


def timed(generate: Generate, prompts: np.ndarray, steps: int) -> tuple[float, float]:
    """Seconds up to the first token, and for each further one on average."""
    ticks = [time.perf_counter()]
    generate(prompts, steps, lambda: ticks.append(time.perf_counter()))
    assert len(ticks) == steps + 2
    return ticks[1] - ticks[0], (ticks[-1] - ticks[1]) / steps


def largest_batch(generate: Generate, work: Workload) -> int:
    """The largest power of two for which the device's memory lasts."""
    import torch

    batch = 0
    with contextlib.suppress(torch.OutOfMemoryError):
        while True:
            timed(generate, work.prompts(work.prompt)[:1].repeat(2 * batch or 1, 0), 2)
            batch = 2 * batch or 1
    return batch


def main(system: str, workload: str, folder: str) -> None:
    """The stages: loading and compiling, the prompt, the steps, and the report."""
    stages, work = Stages(), Workload(**json.loads(workload))
    generate = globals()[system](work, folder)
    timed(generate, work.prompts(work.budget + 200), 4)  # evicts more than once
    peak_bytes(work.device)
    prompts, ticks = work.prompts(work.prompt), itertools.count()
    stages.end()

    def tick() -> None:
        if next(ticks) in (0, work.steps):
            stages.end()

    generate(prompts, work.steps, tick)
    assert next(ticks) == work.steps + 1
    result = {"peak": peak_bytes(work.device)}
    if work.grow_batch:
        result["largest_batch"] = largest_batch(generate, work)
    stages.end(**result)


if __name__ == "__main__":
    main(*sys.argv[1:])
