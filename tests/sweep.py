"""Run every model type of the zoo through both back ends, and write the table of docs/models.md.

    python -m tests.sweep [TYPE ...] [--again] [--jobs N] [--backend inductor]

Each type runs in a process of its own and leaves a file, so an interrupted sweep goes on where it
stopped. The exit status is 1 if a type neither works nor is refused.
"""

import argparse
import functools
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}

import torch
import transformers

import sh_compile
from sh_compile.compiler import Settings, analyse
from sh_compile.files import atomic_file, write_json
from sh_compile.integrations.model import BudgetedModel
from .garbage import collect_seldom
from .promises import MAX_KL, assert_recalls, assert_works, mean_kl
from .zoo import ZOO, build

ROOT = Path(__file__).parents[1]
MARK = "<!-- The sweep writes everything below. -->"
BUDGET, PATIENCE = 24, 300  # slots; seconds for one type
CLASSES = ("attention-only", "encoder-family", "hybrid", "no-attention")


def attempt(check):
    try:
        return {"status": "works", "detail": check()}
    except sh_compile.UnsupportedModelError as error:
        return {
            "status": "refused",
            "detail": f"`{error.module}`, `{error.operation}`: {error.reason}",
        }
    except Exception:
        return {"status": "FAILED", "detail": traceback.format_exc()}


def try_type(name, backend):
    model, found = build(name), {}

    def with_torch():
        built = functools.partial(BudgetedModel.build, program := analyse(model))
        lm = found["lm"] = built(Settings.checked(BUDGET, backend=backend))
        found["logits"] = assert_works(model, lm, BUDGET)
        assert_recalls(built(Settings.checked(40, backend=backend, recall=True)))
        forms = [form for site in lm.report.sites for form in (*site.mask.split(", "), *site.notes)]
        forms = [re.sub(r" (of site )?\d+", "", form) for form in forms]
        forms = [form.replace("reads the slots", "shared keys") for form in forms]
        forms += ["a warning"] * bool(program.doubts)
        return ", ".join(sorted(set(forms) - {"causal", "exact at any length"}))

    def with_onnx():
        with tempfile.TemporaryDirectory() as folder:
            sh_compile.export_onnx(found["lm"], folder)
            logits = assert_works(model, sh_compile.load_onnx(folder), BUDGET)
        assert mean_kl(logits, found["logits"]) <= MAX_KL, "the back ends disagree"
        return ""

    result = {"torch": attempt(with_torch)}
    return result | {"onnx": attempt(with_onnx) if "logits" in found else result["torch"]}


def sweep(names, folder, backend, jobs):
    torch.set_num_threads(1)  # so that there are no threads to lose in a fork
    sh_compile.transform(build("llama"), backend="eager")  # pay for the lazy imports once
    collect_seldom()
    waiting, running = list(names), {}
    while waiting or running:
        if waiting and len(running) < jobs:
            name = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(
                target=lambda n: write_json(folder / f"{n}.json", try_type(n, backend)), args=[name]
            )
            process.start()
            running[name] = process, time.monotonic()
        time.sleep(0.05)
        for name, (process, start) in list(running.items()):
            if time.monotonic() - start > PATIENCE:
                process.kill()
            if process.exitcode is None:
                continue
            if process.exitcode:
                lost = {"status": "FAILED", "detail": f"crashed or hung ({process.exitcode})"}
                write_json(folder / f"{name}.json", {"torch": lost, "onnx": lost})
            statuses = (
                r["status"] for r in json.loads((folder / f"{name}.json").read_text()).values()
            )
            print(f"{name}: {', '.join(statuses)} ({time.monotonic() - start:.0f} s)", flush=True)
            del running[name]


def tables(results, backend):
    def works(kind, side):
        return sum(
            r[side]["status"] == "works" for n, r in results.items() if ZOO[n]["class"] == kind
        )

    totals = Counter(entry["class"] for entry in ZOO.values())
    lines = [
        f'Swept with torch {torch.__version__} (`backend="{backend}"`) and transformers '
        f"{transformers.__version__}.\n",
        "| class | types | torch | ONNX |\n|---|---|---|---|",
        *(f"| {k} | {totals[k]} | {works(k, 'torch')} | {works(k, 'onnx')} |" for k in CLASSES),
        "\n| type | class | torch | ONNX | forms found, or the reason |\n|---|---|---|---|---|",
    ]
    for name, result in sorted(results.items()):
        details = dict.fromkeys(
            r["detail"].splitlines()[-1] for r in result.values() if r["detail"]
        )
        statuses = (r["status"] for r in result.values())
        cells = name, ZOO[name]["class"], *statuses, "; ".join(details).replace("|", "\\|")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(ZOO))
    parser.add_argument("--again", action="store_true", help="forget these types' results first")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--backend", default="eager")
    args = parser.parse_args()
    if unknown := set(args.types) - set(ZOO):
        parser.error(f"not in the zoo: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    folder = ROOT / "benchmarks" / "results" / f"sweep-{args.backend}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.types if args.again else ():
        (folder / f"{name}.json").unlink(missing_ok=True)
    sweep(
        [n for n in args.types if not (folder / f"{n}.json").exists()],
        folder,
        args.backend,
        args.jobs,
    )

    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    if set(results) == set(ZOO):
        page = ROOT / "docs" / "models.md"
        with atomic_file(page) as scratch:
            scratch.write_text(
                f"{page.read_text().partition(MARK)[0]}{MARK}\n\n{tables(results, args.backend)}\n"
            )
    failed = [n for n, r in results.items() if any(x["status"] == "FAILED" for x in r.values())]
    sys.exit(f"failed, see {folder}: {' '.join(sorted(failed))}" if failed else 0)


if __name__ == "__main__":
    main()
