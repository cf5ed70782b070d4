"""Decode, prefill and memory beside the peers, each in a process of its own.

    python benchmarks/speed.py [--workloads NAME ...] [--systems NAME ...] [--device cuda]

The peers pin other versions of transformers, so each is installed into an environment of its own,
.venv-NAME, on first use. Converted models are kept in benchmarks/results. All systems are in
memory at once, which takes about 18 GB; with less, name fewer.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from limits import best_possible, measure_machine
from quality import paragraphs
from systems import RANDOM_8B, Workload
from turns import Timed, take_turns

from sh_compile.cli.text import read_text
from sh_compile.files import write_json
from sh_compile.integrations.loading import load_tokenizer

HERE = Path(__file__).resolve().parent
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
WORKLOADS = {
    "standard": Workload(SMOL, batch=4, prompt=4000, budget=800),
    "batch-1": Workload(SMOL, batch=1, prompt=4000, budget=800),
    "gpt2": Workload(GPT2, batch=4, prompt=860, budget=160),
}
ON_CUDA = Workload(RANDOM_8B, batch=8, prompt=16000, budget=3200, device="cuda")
SYSTEMS = {
    "stock": "transformers, full cache",
    "static": "transformers, static cache, torch.compile",
    "kvpress": "kvpress, SnapKV",
    "genai": "onnxruntime-genai, full cache",
    "openvino": "OpenVINO GenAI, eviction",
    "openvino_8_bit": "OpenVINO GenAI, eviction, 8-bit cache",
    "ours_torch": "sh_compile, torch.compile",
    "ours_onnx": "sh_compile, ONNX Runtime",
    "ours_torch_recall": "sh_compile, torch.compile, recall",
    "ours_onnx_recall": "sh_compile, ONNX Runtime, recall",
}
PEERS = {
    "kvpress": ["kvpress==0.5.5"],
    "genai": ["onnxruntime-genai==0.18.0", "onnx", "onnx-ir", "transformers"],
    "openvino": ["openvino-genai==2026.4.*", "optimum-intel[openvino]"],
}
TURN = 0.5  # seconds
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}  # OpenVINO sends no telemetry under CI
Result = dict[str, Any]  # step, prefill and peak, or an error


def run(*command: object, **environment: str) -> str:
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=os.environ | QUIET | environment,
    )
    if result.returncode:
        raise RuntimeError(result.stderr.strip().splitlines()[-1][:200])
    return result.stdout


def python_for(family: str) -> Path:
    if family not in PEERS:
        return Path(sys.executable)
    python = HERE.parent / f".venv-{family}" / "bin" / "python"
    if not (ready := python.parents[1] / ".ready").exists():
        run(sys.executable, "-m", "venv", python.parents[1])
        for packages in ([f"torch=={torch.__version__.partition('+')[0]}"], PEERS[family]):
            run(python, "-m", "pip", "install", *packages)
        ready.touch()
    return python


def convert(family: str, python: Path, work: Workload, scratch: Path) -> Path:
    """The folder that a system loads. Ours is exported anew each time, as the code may change."""
    folder = HERE / "results" / f"{family}-{Path(work.model).name}"
    if family.startswith("ours_onnx"):
        settings = ["--budget", work.budget, *["--recall"] * family.endswith("recall")]
        run(python, "-m", "sh_compile", "export", work.model, *settings, "-o", scratch)
        return scratch
    if family == "genai" and not (folder / "genai_config.json").exists():
        options = ["-p", "fp32", "-e", "cpu", "-c", scratch, "--extra_options", "hf_token=false"]
        options += ["prune_lm_head=true"]  # logits for the last position only
        run(
            python,
            "-m",
            "onnxruntime_genai.models.builder",
            "-m",
            work.model,
            "-o",
            folder,
            *options,
        )
    if family == "openvino" and not (folder / "openvino_tokenizer.xml").exists():
        options = ["--weight-format", "fp32", "--task", "text-generation-with-past"]
        run(
            python.with_name("optimum-cli"),
            "export",
            "openvino",
            "-m",
            work.model,
            *options,
            folder,
        )
    return folder


def measure(systems: list[str], work: Workload) -> dict[str, Result]:
    """The results of systems that are all loaded, and then take turns."""
    results, processes = {}, {}
    with contextlib.ExitStack() as stack:
        for system in systems:
            family = system.removesuffix("_8_bit")
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            try:
                python = python_for(family)
                folder = convert(family, python, work, scratch)
            except RuntimeError as error:
                results[system] = {"error": str(error)}
                continue
            command = python, HERE / "systems.py", system, json.dumps(asdict(work)), folder
            processes[system] = process = Timed(command, os.environ | QUIET)
            stack.callback(process.close)
            process.run()
        for _ in range(3):
            take_turns(processes.values(), TURN if len(processes) > 1 else None)
    for system, process in processes.items():
        results[system] = process.result
        if "error" not in process.result:
            _, prompt, steps, _ = process.seconds
            speeds = {"step": steps / work.steps, "prefill": work.batch * work.prompt / prompt}
            results[system] |= speeds
    return results


def with_text(work: Workload, path: str) -> Workload:
    text, ids = paragraphs(read_text(path)), HERE / "results" / "prompts.npy"
    np.save(ids, load_tokenizer(work.model).encode(text[len(text) * 42 // 100 :], verbose=False))
    return replace(work, text=str(ids))


def row(title: str, result: Result, stock: Result | None, limit: tuple[float, float]) -> str:
    if "error" in result:
        return f"| {title} | does not run: {result['error']} |"
    step, prefill, peak = (result[name] for name in ("step", "prefill", "peak"))
    stock = stock if stock and "error" not in stock else dict.fromkeys(result, float("nan"))
    cells = [
        f"{1000 * step:.1f} | {stock['step'] / step:.2f}x | {limit[0] / step:.0%}",
        f"{prefill:.0f} | {prefill / stock['prefill']:.2f}x | {prefill / limit[1]:.0%}",
        f"{peak / 1e9:.2f} | {peak / stock['peak']:.2f}",
    ]
    return f"| {' | '.join([title, *cells])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--largest-batch", action="store_true", help="find it too, on a GPU")
    parser.add_argument("--text", help="take the prompts from past 40%% of this file")
    args = parser.parse_args()
    workloads, systems = {name: WORKLOADS[name] for name in args.workloads}, list(SYSTEMS)
    if args.device == "cuda":  # the others need a checkpoint to convert, or have no bfloat16
        workloads = {"cuda": replace(ON_CUDA, grow_batch=args.largest_batch)}
        systems = ["stock", "static", "kvpress", "ours_torch"]
    systems = args.systems or systems
    (HERE / "results").mkdir(exist_ok=True)

    bandwidth, rate = measure_machine(args.device, Workload.threads)
    print(
        f"This machine reads {bandwidth / 1e9:.1f} GB/s and multiplies at {rate / 1e9:.0f} GFLOP/s."
    )
    for name, work in workloads.items():
        work = with_text(work, args.text) if args.text else work
        limit, results = best_possible(work, bandwidth, rate), {}
        print(
            f"\n{work}\nLimit: {1000 * limit[0]:.1f} ms a step, {limit[1]:.0f} prompt tokens/s.\n"
        )
        titles = ["system", "decode, ms a step", "vs stock", "of limit", "prefill, tokens/s"]
        titles += ["vs stock", "of limit", "peak, GB", "of stock"]
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        # A GPU goes on working for a stopped process, and has memory for only one.
        for together in [systems] if args.device == "cpu" else [[one] for one in systems]:
            results |= measure(together, work)
        for system in systems:
            print(row(SYSTEMS[system], results[system], results.get("stock"), limit), flush=True)
        for system, result in results.items():
            if batch := result.get("largest_batch"):
                throughput = work.batch / result["step"]
                print(f"{SYSTEMS[system]}: {throughput:.0f} tokens/s; a batch of {batch} fits")
        write_json(HERE / "results" / f"speed-{name}.json", results)


if __name__ == "__main__":
    main()
