"""docs/speed.md on starting: whole processes, which take turns.

    python benchmarks/startup.py [--only SECTION ...] [--baseline CHECKOUT]

``--baseline`` is a checkout of another commit, whose first compile is timed beside ours.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPT = "The ferry crossed the river"
TURNS = 5

ONE_TOKEN = f"""
import sys, transformers
{{load}}
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])({PROMPT!r}, return_tensors="pt")
print(model.generate(**ids, max_new_tokens=1, do_sample=False)[0, -1])
"""
STOCK = "model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
SAVED = "import sh_compile; model = sh_compile.load(sys.argv[1])"
FIRST_COMPILE = f"""
import sys, time, torch, transformers, sh_compile
model = transformers.AutoModelForCausalLM.from_pretrained({SMOL!r}, dtype="float32")
transform = sh_compile.transform  # imports the compiler, which is not timed
start = time.perf_counter()
lm = transform(model, 800, recall=False)
ids = 100 + torch.arange(int(sys.argv[1]))[None]
times = [time.perf_counter() - start]
for new in (1, 16):
    lm.generate(ids, max_new_tokens=new, eos_token_id=None)
    times.append(time.perf_counter() - start)
print(*times)
"""
SESSION = (
    "import sys, sh_compile; sh_compile.Session(sys.argv[1]).generate('The ferry. ' * 400, 16)"
)
BARE = """
import json, sys, numpy as np, onnxruntime as ort
manifest = json.load(open(f"{sys.argv[1]}/manifest.json"))
options = ort.SessionOptions()
options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
options.enable_mem_pattern = False
session = ort.InferenceSession(f"{sys.argv[1]}/model.onnx", options)
tensors = [t for group in manifest["layout"]["groups"] for t in group["tensors"]]
given = {t["name"]: np.ones([1, *t["shape"]], t["dtype"]) for t in tensors}
given |= dict.fromkeys(["seen", "start", "pick"], np.zeros(1, int))
chunk = manifest["step"]["max_tokens"]
given |= {"tokens": np.ones((1, chunk), int), "count": np.array([chunk])}
binding = session.io_binding()
values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in given.items()}
for graph_input in session.get_inputs():
    binding.bind_ortvalue_input(graph_input.name, values[graph_input.name])
binding.bind_output("logits")
for name in manifest["step"]["in_place"]:
    binding.bind_ortvalue_output(f"new_{name}", values[name])
session.run_with_iobinding(binding)
"""


class Run(NamedTuple):
    seconds: float
    peak: int  # bytes
    output: str


def python(*arguments: object, checkout: Path = HERE.parent, **variables: str) -> Run:
    env = os.environ | {"PYTHONPATH": str(checkout), "ORT_DISABLE_TELEMETRY": "1"} | variables
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        command = [sys.executable, *map(str, arguments)]
        start = time.perf_counter()
        child = subprocess.Popen(
            command, env=env, cwd=checkout, stdin=subprocess.DEVNULL, stdout=out, stderr=err
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(err.read())
        return Run(seconds, usage.ru_maxrss * 1024, out.read())


def sh_compile(*arguments: object) -> Run:
    return python("-m", "sh_compile", *arguments)


def folder(command: str) -> Path:
    """Return the folder that ``export`` or ``save`` writes. It is kept in benchmarks/results."""
    path = HERE / "results" / f"startup-{command}"
    if not path.exists():
        took = sh_compile(command, SMOL, "--budget", 800, "--recall", "-o", path).seconds
        print(f"sh-compile {command}: {took:.0f} s", flush=True)
    return path


def first_token(args: argparse.Namespace) -> None:
    exported = folder("export")
    saved = folder("save")
    times = []
    for _ in range(TURNS):
        with tempfile.TemporaryDirectory() as empty:
            bare = {"PATH": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
            runs = (
                python("-c", ONE_TOKEN.format(load=STOCK), SMOL, HF_HUB_OFFLINE="1"),
                sh_compile("generate", exported, "--prompt", PROMPT, "--max-new-tokens", 1),
                python("-c", ONE_TOKEN.format(load=SAVED), saved, **bare),
            )
        times.append([run.seconds for run in runs])
    stock, *ours = map(statistics.median, zip(*times, strict=True))
    print(f"transformers: {stock:.2f} s")
    for name, seconds in zip(("an export", "a saved folder"), ours, strict=True):
        print(f"{name}: {seconds:.2f} s ({seconds / stock:.2f})", flush=True)


def first_compile(args: argparse.Namespace) -> None:
    for tokens in (40, 1000):
        for checkout in filter(None, [args.baseline, HERE.parent]):
            with tempfile.TemporaryDirectory() as cache:
                for which in ("empty", "warm") if checkout == HERE.parent else ("empty",):
                    run = python(
                        "-c",
                        FIRST_COMPILE,
                        tokens,
                        checkout=checkout,
                        TORCHINDUCTOR_CACHE_DIR=cache,
                    )
                    ready, one, more = map(float, run.output.split())
                    print(
                        f"{checkout}, {tokens} tokens, {which} cache: transform after "
                        f"{ready:.1f} s, the first token after {one:.1f} s, and a reply after "
                        f"{more:.1f} s",
                        flush=True,
                    )


def session_memory(args: argparse.Namespace) -> None:
    ours, bare = (python("-c", script, folder("export")).peak / 1e6 for script in (SESSION, BARE))
    print(f"a Session peaks at {ours:.0f} MB, and a bare step at {bare:.0f} MB", flush=True)


def large_export(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as path:
        export = sh_compile("export", LARGE, "--budget", 800, "--recall", "-o", path)
        prompt = "What is the capital of France?"
        answer = sh_compile("generate", path, "--chat", "--prompt", prompt, "--max-new-tokens", 12)
        weights = Path(path, "model.onnx.data").stat().st_size
    print(
        f"{LARGE}, {weights / 1e9:.2f} GB: exported in {export.seconds:.0f} s, with a peak of "
        f"{export.peak / 1e9:.2f} GB; {answer.output.strip()!r} with {answer.peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    sections = {f.__name__: f for f in (first_token, first_compile, session_memory, large_export)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--baseline", type=lambda path: Path(path).resolve())
    args = parser.parse_args()
    for name in args.only:
        sections[name](args)
