"""Free greedy replies to chats that ask for something far back, beside the full cache's.

    python benchmarks/replies.py TEXT [--tasks NAME ...] [--model NAME] [--part tune]

A task is one of ``reply_cases.py``, or a needle with a length, such as ``multikey_2@8000``. The
prose between the facts is from the text's first 35% for tuning, and else from past 42%. A text that
is longer than the model's positions gets no reply from the full cache.

Each case leaves a line in benchmarks/results/replies, and is skipped if that is there.
"""

import argparse
import functools
import random
import textwrap
from typing import Any

import numpy as np
from recalling import Recalling, Results, add_model_arguments
from reply_cases import NEEDLES, TASKS, Case, needle

from sh_compile.cli.text import read_text

PARAGRAPHS = 20
PARAGRAPH_CHARACTERS = 400  # together about 2,000 tokens
ALL_TASKS = [*TASKS, *(f"{kind}@{n}" for n in (4000, 8000, 128000) for kind in NEEDLES)]


def case_of(task: str, seed: str, text: str, model: Recalling) -> Case:
    generator = random.Random(seed)
    if task not in TASKS:
        kind, tokens = task.split("@")
        return needle(generator, kind, int(tokens), model.count)
    length = PARAGRAPHS * PARAGRAPH_CHARACTERS
    start = generator.randrange(len(text) - length)
    prose = textwrap.wrap(" ".join(text[start : start + length].split()), PARAGRAPH_CHARACTERS)
    return TASKS[task](generator, prose)


def measure(model: Recalling, case: Case) -> dict[str, Any]:
    text = model.render(case.messages) + case.reply_prefix
    prompt = np.array(model.tokenizer.encode(text, add_special_tokens=False))
    fits = len(prompt) + case.reply_tokens <= model.original.config.max_position_embeddings
    return {
        "answers": case.answers,
        "full": model.full_reply(prompt, case.reply_tokens) if fits else "",
        "ours": model.reply(prompt, case.reply_tokens).text,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--tasks", nargs="+", default=ALL_TASKS)
    parser.add_argument("--cases", type=int, default=30)
    add_model_arguments(parser)
    args = parser.parse_args()
    model = Recalling(args)
    results = Results("replies", args)
    text = read_text(args.text)
    text = text[: len(text) * 35 // 100] if args.part == "tune" else text[len(text) * 42 // 100 :]

    print("| task | answers | full cache | ours | both | both, as a share of the full cache's |")
    print("|---|---|---|---|---|---|")
    for task in args.tasks:
        right = []  # for each answer, whether the full cache's reply holds it, and whether ours
        for number in range(args.cases):
            case = case_of(task, f"{args.part} {task} {number}", text, model)
            replies = results.get(f"{task} {number}", functools.partial(measure, model, case))
            right += [(x in replies["full"], x in replies["ours"]) for x in case.answers]
        full, ours = np.sum(right, 0)
        both = np.all(right, 1).sum()
        share = f"{both / full:.2f}" if full else ""
        print(f"| {task} | {len(right)} | {full} | {ours} | {both} | {share} |", flush=True)


if __name__ == "__main__":
    main()
