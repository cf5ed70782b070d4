"""Try many model types, each in a process of its own, and put their table in a page of the docs.

Each type leaves a file, so an interrupted sweep goes on where it stopped.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import sh_compile
from sh_compile.files import atomic_file, write_json
from .garbage import collect_seldom
from .zoo import build

ROOT = Path(__file__).parents[1]
MARK = "<!-- The sweep writes everything below. -->"
BUDGET = 24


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


def renew_page(name, mark, text):
    """Replace what follows ``mark`` in a page of the docs."""
    with atomic_file(page := ROOT / "docs" / name) as scratch:
        scratch.write_text(f"{page.read_text().partition(mark)[0]}{mark}\n\n{text}\n")


def parser_for(description, types):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("types", nargs="*", default=list(types))
    parser.add_argument("--again", action="store_true", help="forget these types' results first")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--patience", type=int, default=900, help="seconds for one type")
    return parser


def sweep(args, types, work, label, page=None, tables=None):
    """Exits with 1 if a type failed. The page is written once all ``types`` have a result."""
    if unknown := set(args.types) - set(types):
        sys.exit(f"unknown types: {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    folder = ROOT / "benchmarks" / "results" / f"sweep-{label}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in args.types if args.again else ():
        (folder / f"{name}.json").unlink(missing_ok=True)
    _run(work, [n for n in args.types if not (folder / f"{n}.json").exists()], folder, args)

    results = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    if page and set(results) == set(types):
        renew_page(page, MARK, tables(results))
    failed = [n for n, r in results.items() if any(x["status"] == "FAILED" for x in r.values())]
    sys.exit(f"failed, see {folder}: {' '.join(sorted(failed))}" if failed else 0)


def _run(work, names, folder, args):
    torch.set_num_threads(1)  # so that there are no threads to lose in a fork
    sh_compile.transform(build("llama"), backend="eager")  # pay for the lazy imports once
    collect_seldom()
    waiting = list(names)
    running = {}
    while waiting or running:
        if waiting and len(running) < args.jobs:
            name = waiting.pop(0)
            process = multiprocessing.get_context("fork").Process(
                target=lambda n: write_json(folder / f"{n}.json", work(n)), args=[name]
            )
            process.start()
            running[name] = process, time.monotonic()
        time.sleep(0.05)
        for name, (process, start) in list(running.items()):
            if time.monotonic() - start > args.patience:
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
