"""Decode, prefill and memory beside the peers, each in a process of its own.

    python benchmarks/speed.py [--weights 4|8|32] [--workloads NAME ...] [--systems NAME ...]

The peers pin other versions of transformers, so each is installed into an environment of its own,
.venv-NAME, on first use. Converted models are kept in benchmarks/results. All systems are in
memory at once, which takes about 18 GB; with less, name fewer.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import peers
import torch
from limits import Limit, Machine, best_possible, measure_machine
from quality import paragraphs
from systems import SYSTEMS
from turns import Timed, take_turns
from workload import RANDOM_8B, Workload, load

from sh_compile.cli.text import read_text
from sh_compile.files import write_json
from sh_compile.integrations.hub import load_tokenizer

HERE = Path(__file__).resolve().parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
WORKLOADS = {
    "standard": Workload(SMOL, batch=4, prompt=4000, budget=800),
    "batch-1": Workload(SMOL, batch=1, prompt=4000, budget=800),
    "gpt2": Workload(GPT2, batch=4, prompt=860, budget=160),
    "1.7B": Workload(SMOL.replace("135M", "1.7B"), batch=2, prompt=2000, budget=400),
}
ON_CUDA = Workload(RANDOM_8B, batch=8, prompt=16000, budget=3200, device="cuda")
TURN = 0.5  # seconds
KL_PASSAGES = 3
KL_PASSAGE_TOKENS = 384
Result = dict[str, Any]  # step, prefill, peak and perhaps kl, or an error


def prepare(name: str, work: Workload, ours: Path) -> tuple[Path, Path, dict[str, str]]:
    """A system's Python, the folder that it loads and its environment."""
    system = SYSTEMS[name]
    environment = os.environ | peers.QUIET
    if system.peer is None:
        folder = ours / f"{name}-{Path(work.model).name}-{work.budget}"
        if system.command and not folder.exists():
            command = [sys.executable, "-m", "sh_compile", *system.command, work.model]
            peers.run(*command, "--budget", work.budget, "-o", folder)
        return Path(sys.executable), folder, environment
    python = peers.python_for(system.peer)
    if system.peer == "llama_cpp":
        source = peers.llama_cpp_source(python)
        environment |= {"PYTHONPATH": str(source), "LLAMA_CPP_LIB_PATH": str(source / "build/bin")}
    return python, peers.converted(system.peer, work.model, system.bits), environment


def measure(systems: list[str], work: Workload, ours: Path) -> dict[str, Result]:
    """The results of systems that are all loaded, and then take turns."""
    results = {}
    processes = {}
    logits = {}
    with contextlib.ExitStack() as stack:
        for system in systems:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            try:
                python, folder, environment = prepare(system, work, ours)
            except RuntimeError as error:
                results[system] = {"error": str(error)}
                continue
            logits[system] = scratch / "logits.npy"
            workload = json.dumps(asdict(work))
            command = [python, HERE / "systems.py", system, workload, folder, logits[system]]
            process = Timed(command, environment)
            processes[system] = process
            stack.callback(process.close)
            process.run()
        for _ in ("prefill", "decode", "report"):
            take_turns(processes.values(), TURN if len(processes) > 1 else None)
        for system, process in processes.items():
            results[system] = result = process.result
            if "error" not in result:
                _, prompt, steps, _ = process.seconds
                result |= {"step": steps / work.steps, "prefill": work.batch * work.prompt / prompt}
                if logits[system].exists():
                    result["kl"] = kl(work, logits[system])
    return results


@functools.cache
def original_log_probabilities(work: Workload) -> torch.Tensor:
    with torch.no_grad():
        return load(work)(torch.from_numpy(np.load(work.passages))).logits.log_softmax(-1)


def kl(work: Workload, logits: Path) -> float:
    p = original_log_probabilities(work)
    q = torch.from_numpy(np.load(logits)).log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def with_passages(work: Workload, path: str) -> Workload:
    ids = load_tokenizer(work.model).encode(paragraphs(read_text(path)), verbose=False)
    saved = peers.RESULTS / "passages.npy"
    np.save(saved, [piece[:KL_PASSAGE_TOKENS] for piece in np.array_split(ids, KL_PASSAGES)])
    return replace(work, passages=str(saved))


def with_text(work: Workload, path: str) -> Workload:
    text = paragraphs(read_text(path))
    ids = peers.RESULTS / "prompts.npy"
    np.save(ids, load_tokenizer(work.model).encode(text[len(text) * 42 // 100 :], verbose=False))
    return replace(work, text=str(ids))


def row(title: str, result: Result, best: Result, limit: Limit) -> str:
    if "error" in result:
        return f"| {title} | does not run: {result['error']} |"
    step, prefill, peak = (result[name] for name in ("step", "prefill", "peak"))
    cells = [
        f"{1000 * step:.1f} | {best['step'] / step:.2f}x | {limit.step_seconds / step:.0%}",
        f"{prefill:.0f} | {prefill / best['prefill']:.2f}x | {peak / 1e9:.2f}",
    ]
    if "kl" in result:
        cells.append(f"{result['kl']:.4f}")
    return f"| {' | '.join([title, *cells])} |"


def report(work: Workload, results: dict[str, Result], machine: Machine) -> None:
    """Each column is compared with the peer that is best in it."""
    others = [r for name, r in results.items() if not name.startswith("ours") and "error" not in r]
    best = {
        "step": min((r["step"] for r in others), default=float("nan")),
        "prefill": max((r["prefill"] for r in others), default=float("nan")),
    }
    titles = ["system", "decode, ms a step", "vs best peer", "of roofline", "prefill, tokens/s"]
    titles += ["vs best peer", "peak, GB"]
    if work.passages:
        titles.append("KL")
    print(f"\n{work}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, result in results.items():
        system = SYSTEMS[name]
        limit = best_possible(work, machine, bits=system.bits, cache_bits=system.cache_bits)
        print(row(system.title, result, best, limit), flush=True)
    for name, result in results.items():
        if batch := result.get("largest_batch"):
            throughput = work.batch / result["step"]
            print(f"{SYSTEMS[name].title}: {throughput:.0f} tokens/s; a batch of {batch} fits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", choices=("4", "8", "32"), default="8", help="their bits")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--largest-batch", action="store_true", help="find it too, on a GPU")
    parser.add_argument("--text", help="take the prompts from past 42%% of this file")
    parser.add_argument("--kl-text", default=str(peers.ROOT / "examples/story.txt"))
    scratch = tempfile.TemporaryDirectory()  # by default anew in each run, as the code may change
    parser.add_argument("--folders", default=scratch.name, help="keep our own folders there")
    args = parser.parse_args()
    bits = None if args.weights == "32" else int(args.weights)
    systems = [name for name, system in SYSTEMS.items() if system.bits == bits]
    names = args.workloads or ["standard", "batch-1", "1.7B" if bits else "gpt2"]
    workloads = {name: WORKLOADS[name] for name in names}
    if args.device == "cuda":  # the others need a checkpoint to convert, or have no bfloat16
        workloads = {"cuda": replace(ON_CUDA, grow_batch=args.largest_batch)}
        systems = ["stock", "static", "kvpress", "ours_torch"]
    systems = args.systems or systems
    peers.RESULTS.mkdir(exist_ok=True)

    machine = measure_machine(args.device, Workload.threads)
    print(
        f"This machine reads {machine.bandwidth / 1e9:.1f} GB/s "
        f"and multiplies at {machine.flops / 1e9:.0f} GFLOP/s."
    )
    for name, work in workloads.items():
        work = with_text(work, args.text) if args.text else work
        results = {}
        work = with_passages(work, args.kl_text) if bits and name == "batch-1" else work
        # A GPU goes on working for a stopped process, and has memory for only one.
        for together in [systems] if args.device == "cpu" else [[one] for one in systems]:
            results |= measure(together, work, Path(args.folders))
        report(work, results, machine)
        write_json(peers.RESULTS / f"speed-{name}-{args.weights}.json", results)


if __name__ == "__main__":
    main()
