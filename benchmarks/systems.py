"""Run one system on one workload, in this process.

``speed.py`` runs this file in each system's own environment, so imports are made where needed.
A system loads a model and returns ``generate(prompts, steps, tick)``, which calls ``tick`` each
time that all rows have a new token.
"""

import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from turns import Stages
from workload import Workload, load

Tick = Callable[[], None]
Generate = Callable[[np.ndarray, int, Tick], None]


class Loaded(NamedTuple):
    generate: Generate
    logits: Callable[[np.ndarray], np.ndarray] | None = None  # [T] -> [T, vocabulary]


def through_generate(
    model: Any, context: Callable[[], Any] = contextlib.nullcontext, **options: Any
) -> Loaded:
    import torch

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        def never(input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
            int(input_ids[0, -1])  # waits for the device
            tick()
            return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

        tokens = torch.from_numpy(prompts).to(model.device)
        with torch.no_grad(), context():
            model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=steps + 1,
                do_sample=False,
                eos_token_id=None,
                pad_token_id=0,
                stopping_criteria=[never],
                **options,
            )

    return Loaded(
        generate, lambda ids: model(torch.from_numpy(ids)[None]).logits[0].numpy(force=True)
    )


def stock(work: Workload, folder: str) -> Loaded:
    return through_generate(load(work))


def static(work: Workload, folder: str) -> Loaded:
    from transformers import CompileConfig

    config = CompileConfig(mode="default" if work.device == "cpu" else "reduce-overhead")
    config._compile_all_devices = True  # transformers would leave a CPU model uncompiled
    length = work.prompt + work.steps + 1
    options = {"cache_implementation": "static", "max_cache_len": length, "compile_config": config}
    return through_generate(load(work), **options)


def kvpress(work: Workload, folder: str) -> Loaded:
    from kvpress import SnapKVPress

    model = load(work)
    press = SnapKVPress(compression_ratio=1 - work.budget / work.prompt)
    return through_generate(model, lambda: press(model))


def genai(work: Workload, folder: str) -> Loaded:
    import onnxruntime_genai as og

    config = og.Config(folder)
    threads = {"session_options": {"intra_op_num_threads": work.threads}}
    config.overlay(json.dumps({"model": {"decoder": threads}}))
    model = og.Model(config)

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        parameters = og.GeneratorParams(model)
        length = prompts.shape[1] + steps + 1
        options = {"max_length": length, "min_length": length, "batch_size": len(prompts)}
        if len(prompts) == 1:  # it chunks the prefill of only one row
            options["chunk_size"] = 256
        parameters.set_search_options(do_sample=False, **options)
        generator = og.Generator(model, parameters)
        generator.append_tokens(prompts.astype(np.int32))
        for _ in range(steps + 1):
            generator.generate_next_token()
            tick()

    def logits(ids: np.ndarray) -> np.ndarray:
        generator = og.Generator(model, og.GeneratorParams(model))
        each = []
        for token in ids.astype(np.int32):  # its graph gives those of the last token alone
            generator.append_tokens(token[None])
            each.append(generator.get_logits().ravel().copy())
        return np.stack(each)

    return Loaded(generate, logits)


def openvino(work: Workload, folder: str, **properties: Any) -> Loaded:
    import openvino as ov
    import openvino_genai as og

    blocks = work.budget // 32  # it evicts blocks of 32 tokens
    recent_blocks = max(blocks // 4, 1)
    scheduler = og.SchedulerConfig()
    scheduler.use_cache_eviction = True
    scheduler.cache_eviction_config = og.CacheEvictionConfig(
        32,  # the first tokens, which are never evicted
        32 * recent_blocks,
        32 * blocks,
        og.AggregationMode.NORM_SUM,
    )
    properties["INFERENCE_NUM_THREADS"] = work.threads
    pipeline = og.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        # Rows begin to decode while later ones are still prefilled, so all get tokens to spare.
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

    def logits(ids: np.ndarray) -> np.ndarray:
        """The pipeline gives none, so they come from the same model and settings without it."""
        model = ov.compile_model(Path(folder, "openvino_model.xml"), "CPU", properties)
        given = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
        given |= {"position_ids": np.arange(len(ids))[None], "beam_idx": np.zeros(1, np.int32)}
        return model(given)["logits"][0]

    return Loaded(generate, logits)


def llama_cpp(work: Workload, folder: str, flash_attention: bool) -> Loaded:
    import llama_cpp as lc

    lc.llama_backend_init()
    path = str(Path(folder, "model.gguf")).encode()
    model = lc.llama_model_load_from_file(path, lc.llama_model_default_params())
    settings = lc.llama_context_default_params()
    settings.n_seq_max = work.batch
    settings.n_ctx = work.batch * (work.prompt + work.steps + 1)
    settings.n_threads = settings.n_threads_batch = work.threads
    settings.flash_attn_type = int(flash_attention)
    context = lc.llama_init_from_model(model, settings)
    most = settings.n_batch
    batch = lc.llama_batch_init(most, 0, 1)
    vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))

    def decode(entries: list[tuple[int, int, int]], wanted: int) -> np.ndarray:
        """Run entries of (row, position, token), and return the logits of the last ``wanted``."""
        batch.n_tokens = len(entries)
        for i, (row, position, token) in enumerate(entries):
            batch.token[i] = token
            batch.pos[i] = position
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = row
            batch.logits[i] = i >= len(entries) - wanted
        assert lc.llama_decode(context, batch) == 0
        return np.ctypeslib.as_array(lc.llama_get_logits(context), (wanted, vocabulary))

    def prefill(row: int, ids: np.ndarray, wanted: int = 1) -> np.ndarray:
        lc.llama_memory_seq_rm(lc.llama_get_memory(context), row, -1, -1)
        entries = [(row, position, token) for position, token in enumerate(ids.tolist())]
        for first in range(0, len(entries), most):
            logits = decode(entries[first : first + most], wanted)
        return logits.copy()

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        tokens = [int(prefill(row, ids).argmax()) for row, ids in enumerate(prompts)]
        tick()
        for position in range(prompts.shape[1], prompts.shape[1] + steps):
            entries = [(row, position, token) for row, token in enumerate(tokens)]
            tokens = decode(entries, len(entries)).argmax(1).tolist()
            tick()

    return Loaded(generate, lambda ids: prefill(0, ids, len(ids)))


def ours_torch(work: Workload, folder: str, recall: bool = False) -> Loaded:
    import sh_compile

    return through_generate(
        sh_compile.transform(load(work), work.budget, repack=True, recall=recall)
    )


def ours_loaded(work: Workload, folder: str) -> Loaded:
    import torch

    import sh_compile

    torch.set_num_threads(work.threads)
    return through_generate(sh_compile.load(folder))


def ours_session(work: Workload, folder: str) -> Loaded:
    import sh_compile

    session = sh_compile.Session(folder, threads=work.threads)

    def generate(prompts: np.ndarray, steps: int, tick: Tick) -> None:
        def decode(*arguments: object) -> np.ndarray:
            tick()  # for the token that this step takes in
            return type(session.engine).decode(session.engine, *arguments)

        session.engine.decode = decode
        plain = {"temperature": 0, "eos_token_id": None, "speculate": False}
        session.generate(prompts.tolist(), steps + 1, **plain)
        tick()

    def logits(ids: np.ndarray) -> np.ndarray:
        return session.engine.feed(session.new_cache(), ids[None], ids[None] >= 0, keep=0)[0]

    return Loaded(generate, logits)


class System(NamedTuple):
    title: str
    load: Callable[[Workload, str], Loaded]
    peer: str | None = None  # in `peers.py`
    bits: int | None = None  # of its weights, if they are not floats
    cache_bits: int | None = None
    command: tuple[str, ...] = ()  # the sh-compile command that writes its folder


def _openvino(cache: str) -> Callable[[Workload, str], Loaded]:
    return functools.partial(openvino, INFERENCE_PRECISION_HINT="f32", KV_CACHE_PRECISION=cache)


def _in_4_bits(system: System) -> System:
    command = list(system.command)
    if command:
        command[command.index("--weight-bits") + 1] = "4"
    return system._replace(title=f"{system.title}, 4 bits", bits=4, command=tuple(command))


_LLAMA = functools.partial(llama_cpp, flash_attention=False)
_FLASH = functools.partial(llama_cpp, flash_attention=True)
SYSTEMS = {
    "stock": System("transformers, full cache", stock),
    "static": System("transformers, static cache, torch.compile", static),
    "kvpress": System("kvpress, SnapKV", kvpress, peer="kvpress"),
    "genai": System("onnxruntime-genai, full cache", genai, peer="genai"),
    "openvino": System("OpenVINO GenAI, eviction", _openvino("f32"), peer="openvino"),
    "openvino_8_bit": System(
        "OpenVINO GenAI, eviction, 8-bit cache", _openvino("u8"), peer="openvino", cache_bits=8
    ),
    "ours_torch": System("sh_compile, torch.compile", ours_torch),
    "ours_onnx": System("sh_compile, ONNX Runtime", ours_loaded, command=("export", "--no-recall")),
    "ours_torch_recall": System(
        "sh_compile, torch.compile, recall", functools.partial(ours_torch, recall=True)
    ),
    "ours_onnx_recall": System(
        "sh_compile, ONNX Runtime, recall", ours_loaded, command=("export", "--recall")
    ),
    "llama_cpp": System("llama.cpp, full cache", _LLAMA, peer="llama_cpp", bits=8, cache_bits=16),
    "llama_cpp_flash": System(
        "llama.cpp, flash attention", _FLASH, peer="llama_cpp", bits=8, cache_bits=16
    ),
    "genai_int8": System("onnxruntime-genai, full cache", genai, peer="genai", bits=8),
    "openvino_int8": System(
        "OpenVINO GenAI, eviction", openvino, peer="openvino", bits=8, cache_bits=8
    ),
    "openvino_int8_f32": System(
        "OpenVINO GenAI, eviction, without bfloat16",
        _openvino("u8"),
        peer="openvino",
        bits=8,
        cache_bits=8,
    ),
    "ours_session": System(
        "sh_compile, ONNX Runtime",
        ours_session,
        bits=8,
        command=("export", "--no-recall", "--weight-bits", "8"),
    ),
    "ours_per_channel": System(
        "sh_compile, ONNX Runtime, per channel",
        ours_session,
        bits=8,
        command=("export", "--no-recall", "--weight-bits", "8", "--per-channel"),
    ),
    "ours_saved": System(
        "sh_compile, torch, 8-bit cache",
        ours_loaded,
        bits=8,
        cache_bits=8,
        command=("save", "--no-recall", "--weight-bits", "8", "--kv-bits", "8"),
    ),
    "ours_saved_recall": System(
        "sh_compile, torch, 8-bit cache, recall",
        ours_loaded,
        bits=8,
        cache_bits=8,
        command=("save", "--weight-bits", "8", "--kv-bits", "8"),
    ),
}
# Each system with 8-bit weights has a twin with 4: Q4_K_M in llama.cpp, and the others' int4.
SYSTEMS |= {
    f"{name.replace('_int8', '')}_int4": _in_4_bits(system)
    for name, system in SYSTEMS.items()
    if system.bits == 8 and "--per-channel" not in system.command  # which is for 8 bits alone
}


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


def main(system: str, workload: str, folder: str, logits_file: str) -> None:
    """The stages: loading and compiling, the prompt, the steps, and the report."""
    stages = Stages()
    work = Workload(**json.loads(workload))
    generate, logits = SYSTEMS[system].load(work, folder)
    timed(generate, work.prompts(work.budget + 200), 4)  # evicts more than once
    peak_bytes(work.device)
    prompts = work.prompts(work.prompt)
    ticks = itertools.count()
    stages.end()

    def tick() -> None:
        if next(ticks) in (0, work.steps):
            stages.end()

    generate(prompts, work.steps, tick)
    assert next(ticks) == work.steps + 1
    result = {"peak": peak_bytes(work.device)}
    if work.passages and logits:
        np.save(logits_file, [logits(ids) for ids in np.load(work.passages)])
    if work.grow_batch:
        result["largest_batch"] = largest_batch(generate, work)
    stages.end(**result)


if __name__ == "__main__":
    main(*sys.argv[1:])
