"""``sh-compile calibrate``: write a budget plan."""

from argparse import Namespace
from dataclasses import replace

from ..evaluation.calibration import calibrate_program
from ..evaluation.quality import cut_passages
from ..files import check_writable
from ..layout.budget import default_budget
from ..progress import say, stage
from . import models
from .text import read_text


def run(args: Namespace) -> None:
    settings = models.settings_of(args)
    text = read_text(args.text)
    check_writable(args.output)
    program = models.load_program(args)
    mean = args.budget or default_budget(program.bounds.context_length)
    length = models.passage_length(args, mean, program.bounds.longest)
    tokenizer = models.load_tokenizer(args)
    passages = cut_passages(tokenizer, text, length, args.passages, shorten=not args.length)
    with stage(f"Calibrating on {len(passages)} passages of {passages.shape[1]} tokens") as advance:
        plan = calibrate_program(program, passages, replace(settings, budget=mean), advance)
    plan.save(args.output)
    least = min(map(min, plan.budgets))
    most = max(map(max, plan.budgets))
    say(f"Wrote {args.output}: heads have {least} to {most} slots, {plan.mean:.1f} on average")
