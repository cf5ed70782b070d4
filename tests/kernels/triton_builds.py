"""Compiles the Triton kernels for real GPUs and real models' sizes, which needs no driver.

As a program, it prints each kernel's registers, and fails if one spills:
``triton_builds [PATTERN ...]``. It takes the builds whose names match all the patterns.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from sh_compile.kernels.gpu import attention, float_experts, linear
from sh_compile.ops.quantized_weights import QuantizedWeight
from .triton_cases import AttentionCase, attention_operands

ARCHITECTURES = [80, 90]
MOST_SHARED_BYTES = 99 * 1024  # what sm_86 and sm_89 allow, the least since sm_80
HALVES = [torch.float16, torch.bfloat16]
STEPS = {"decode": 1, "prefill": 128}  # tokens

LLAMA = AttentionCase(group=4, key_width=128, value_width=128)
NARROW = replace(LLAMA, key_width=64, value_width=64)
BLOOM = replace(LLAMA, group=1, formula="BLOOM's ALiBi")
GEMMA = replace(LLAMA, group=2, key_width=256, value_width=256, formula="soft cap", window=4096)
# Each site, and the types or bits of its slots. With bits, the model's type makes no difference.
SITES = {
    "Llama 3": (LLAMA, [*HALVES, 8, 4, torch.float32]),
    "Mistral's ring": (replace(LLAMA, is_ring=True, window=4096, has_bias=False), [*HALVES, 4]),
    "Qwen2's outliers": (replace(LLAMA, group=7, outliers=6), [8, 4]),
    "Gemma 2": (GEMMA, [*HALVES, 4]),
    "gpt-oss": (replace(NARROW, group=8), HALVES),
    "BLOOM with Scissorhands": (replace(BLOOM, below_uniform=True, has_bias=False), HALVES),
    "MPT": (replace(LLAMA, group=1, formula="MPT's ALiBi"), HALVES),
    "Phi-3": (replace(LLAMA, group=1, key_width=96, value_width=96), HALVES),
    "DeepSeek's latents": (
        replace(LLAMA, heads=1, group=128, key_width=576, value_width=0),
        [*HALVES, 8],
    ),
}


class Usage(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int

    def __str__(self):
        spills = f", SPILLS {self.spilled_bytes} B" if self.spilled_bytes else ""
        return f"{self.kernel} {self.registers} registers, {self.shared_bytes // 1024} KiB{spills}"


def compile_launches(launch, architecture):
    """Call ``launch``, with each kernel that it launches compiled as Triton would, but not run."""
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps each device's kernels apart
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    usages = {}
    run = triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        compiled = run(function, *args, grid=grid, warmup=True, **kwargs)
        usages[compiled.hash] = usage_of(compiled)

    triton.JITFunction.run = compile_only
    try:
        launch()
    finally:
        triton.JITFunction.run = run
    return list(usages.values())


def usage_of(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        text = subprocess.check_output(command, text=True)
    found = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", text)}
    spilled = found["STACK"] + found["LOCAL"]
    return Usage(compiled.name, found["REG"], spilled, compiled.metadata.shared)


def attention_launch(case):
    operands = attention_operands(case)
    return lambda: attention.attend_in_triton(operands, attention.Variant.of(operands), 4)


def linear_launch(dtype, *, bits, rows, experts):
    """Of a Llama-3-8B layer's last matmul, on tensors that have no memory."""
    inputs, outputs = 14336, 4096
    cells = (*experts, outputs // 32, inputs // 32)
    with torch.device("meta"):
        x = torch.empty(rows, inputs, dtype=dtype)
        weight = QuantizedWeight(
            packed=torch.empty(*cells, bits, 32, 4, dtype=torch.uint8),
            scales=torch.empty(*cells, 32, dtype=torch.int16),
        )
        chosen = torch.empty(rows, dtype=torch.int64)
    variant = linear.Variant.of(x, weight, outputs)
    if experts:
        return lambda: linear.expert_linear_in_triton(x, weight, chosen, variant)
    return lambda: linear.linear_in_triton(x, weight, variant)


def float_experts_launch(dtype, *, rows, transposed):
    """Of Mixtral's last matmul in a layer, on tensors that have no memory."""
    with torch.device("meta"):
        x = torch.empty(rows, 14336, dtype=dtype)
        weights = torch.empty(8, 4096, 14336, dtype=dtype).mT
        chosen = torch.empty(rows, dtype=torch.int64)
    weights = weights if transposed else weights.contiguous()
    variant = float_experts.Variant.of(x, weights)
    return lambda: float_experts.float_experts_in_triton(x, weights, chosen, variant)


def launches():
    """Yield the name of each build, and a function that launches its kernels."""
    for site, (case, storages) in SITES.items():
        for storage, (kind, tokens) in itertools.product(storages, STEPS.items()):
            stored = f"{storage}-bit" if storage in (8, 4) else str(storage).removeprefix("torch.")
            own = replace(case, storage=storage, tokens=tokens)
            yield f"{site}, {stored}, {kind}", attention_launch(own)
    for dtype, bits in [*itertools.product(HALVES, (8, 4)), (torch.float32, 8)]:
        for layer, experts in {"weights": (), "experts": (8,)}.items():
            for kind, rows in {"decode": 2, "prefill": 256}.items():
                name = f"{bits}-bit {layer}, {str(dtype).removeprefix('torch.')}, {kind}"
                yield name, linear_launch(dtype, bits=bits, rows=rows, experts=experts)
    for dtype, transposed in itertools.product([*HALVES, torch.float32], (True, False)):
        for kind, rows in {"decode": 2, "prefill": 256}.items():
            order = "by output" if transposed else "by input"
            name = f"float experts {order}, {str(dtype).removeprefix('torch.')}, {kind}"
            yield name, float_experts_launch(dtype, rows=rows, transposed=transposed)


def main(words):
    built = 0
    failures = []
    for (title, launch), architecture in itertools.product(launches(), ARCHITECTURES):
        name = f"{title}, sm_{architecture}"
        if all(re.search(word, name) for word in words):
            usages = compile_launches(launch, architecture)
            print(f"{name}: {'; '.join(map(str, usages))}", flush=True)
            built += 1
            if not usages or any(
                usage.spilled_bytes or usage.shared_bytes > MOST_SHARED_BYTES for usage in usages
            ):
                failures.append(name)
    print(f"{built} builds with Triton {triton.__version__}")
    if failures or not built:
        sys.exit(f"these spill registers or need too much shared memory: {failures}")


if __name__ == "__main__":
    main(sys.argv[1:])
