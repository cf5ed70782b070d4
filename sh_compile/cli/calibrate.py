"""``sh-compile calibrate``: write a budget plan.

A *plan* gives each KV head its own *budget*, the number of tokens that it can cache. A *passage* is
a piece of ``--text`` that is measured on.
"""

from argparse import Namespace
from dataclasses import replace

from ..compiler import CompileOptions
from ..evaluation.calibration import calibrate_program
from ..evaluation.quality import cut_passages
from ..files import check_distinct, check_writable
from ..integrations.hub import load_tokenizer
from ..layout.budget import default_budget
from ..layout.formats.plan import PlanFile
from ..loading.with_torch import analyse_original
from ..progress import say, stage
from .options import compile_options, load_options, passage_length
from .text import read_text


def run(args: Namespace) -> None:
    settings = CompileOptions.checked(**compile_options(args))
    text = read_text(args.text)
    check_distinct([args.output], [args.text])
    check_writable(args.output, PlanFile.file_kind())
    program = analyse_original(args.model, load_options(args))
    mean = args.budget or default_budget(program.bounds.context_length)
    length = passage_length(args, mean, program.bounds.longest)
    tokenizer = load_tokenizer(args.model, args.trust_remote_code)
    passages = cut_passages(tokenizer, text, length, args.passages, shorten=not args.length)
    with stage(f"Calibrating on {len(passages)} passages of {passages.shape[1]} tokens") as advance:
        plan = calibrate_program(program, passages, replace(settings, budget=mean), advance)
    plan.save(args.output)
    least = min(map(min, plan.budgets))
    most = max(map(max, plan.budgets))
    say(f"Wrote {args.output}: heads have {least} to {most} slots, {plan.mean:.1f} on average")
