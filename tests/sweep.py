"""Run every model type of the zoo through both back ends, and write the table of docs/models.md.

    python -m tests.sweep [TYPE ...] [--again] [--jobs N] [--backend inductor] [--without-onnx]

The exit status is 1 if a type neither works nor is refused.
"""

import functools
import os
import re
import tempfile
from collections import Counter

os.environ |= {"HF_HUB_OFFLINE": "1", "ORT_DISABLE_TELEMETRY": "1"}

import torch
import transformers

import sh_compile
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from .promises import MAX_KL, assert_recalls, assert_works, mean_kl
from .sweeping import BUDGET, attempt, parser_for, sweep
from .zoo import ZOO, build

CLASSES = ("attention-only", "encoder-family", "hybrid", "no-attention")


def try_type(name, backend, onnx=True):
    model = build(name)
    found = {}

    def with_torch():
        built = functools.partial(build_model, program := analyse(model))
        lm = found["lm"] = built(CompileOptions.checked(BUDGET, backend=backend))
        found["logits"] = assert_works(model, lm, BUDGET)
        assert_recalls(built(CompileOptions.checked(40, backend=backend, recall=True)))
        forms = [form for site in lm.report.sites for form in (*site.mask.split(", "), *site.notes)]
        forms = [re.sub(r" (of site )?\d+", "", form) for form in forms]
        forms = [form.replace("reads the slots", "shared keys") for form in forms]
        if program.model.description.why_no_generation:
            forms.append("no generate")
        return ", ".join(sorted(set(forms) - {"causal", "exact at any length"}))

    def with_onnx():
        with tempfile.TemporaryDirectory() as folder:
            sh_compile.export_onnx(found["lm"], folder)
            logits = assert_works(model, sh_compile.load_onnx(folder), BUDGET)
        assert mean_kl(logits, found["logits"]) <= MAX_KL, "the back ends disagree"
        return ""

    result = {"torch": attempt(with_torch)}
    if not onnx:
        return result
    return result | {"onnx": attempt(with_onnx) if "logits" in found else result["torch"]}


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
    parser = parser_for(__doc__, ZOO)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--without-onnx", action="store_true", help="and write no table")
    args = parser.parse_args()
    work = functools.partial(try_type, backend=args.backend, onnx=not args.without_onnx)
    if args.without_onnx:
        sweep(args, ZOO, work, label=f"{args.backend}-without-onnx")
    else:
        table = functools.partial(tables, backend=args.backend)
        sweep(args, ZOO, work, label=args.backend, page="models.md", tables=table)


if __name__ == "__main__":
    main()
