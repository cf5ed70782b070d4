"""Free greedy replies to chats that ask for something far back, beside the full cache's.

    python benchmarks/replies.py TEXT [--tasks NAME ...] [--model NAME] [--part tune]

A task is one of ``reply_cases.py``, or one of ``ruler_cases.py`` with a length, such as
``multikey_2@8000``. The prose between the facts is from the text's first 35% for tuning, and else
from past 42%. A text that is longer than the model's positions gets no reply from the full cache.

Each reply leaves a line in benchmarks/results/replies, and is skipped if that is there.
"""

import argparse
import functools
import random
import textwrap

import numpy as np
from recalling import Recalling, Results, add_model_arguments
from reply_cases import PER_DOCUMENT, TASKS, Case
from ruler_cases import NEEDLES, OTHERS, ruler

from sh_compile.cli.text import read_text

PARAGRAPHS = 20
PARAGRAPH_CHARACTERS = 400  # together about 2,000 tokens
CASES = {
    **dict.fromkeys(TASKS, 30),
    **{f"{task}@{tokens}": 10 for tokens in (4000, 8000) for task in NEEDLES},
    **{f"{task}@128000": 20 for task in NEEDLES},
    **{f"{task}@4000": 20 for task in OTHERS},
}


def cases_of(task: str, count: int, part: str, text: str, model: Recalling) -> list[Case]:
    if task not in TASKS:
        name, tokens = task.split("@")
        return ruler(name, int(tokens), count, f"{part} {task}", model.tokenizer)
    text = text[: len(text) * 35 // 100] if part == "tune" else text[len(text) * 42 // 100 :]
    length = PARAGRAPHS * PARAGRAPH_CHARACTERS
    cases = []
    for number in range(0, count, PER_DOCUMENT):
        generator = random.Random(f"{part} {task} {number}")
        start = generator.randrange(len(text) - length)
        prose = textwrap.wrap(" ".join(text[start : start + length].split()), PARAGRAPH_CHARACTERS)
        cases += TASKS[task](generator, prose)
    return cases[:count]


def answers_in(reply: str, case: Case) -> list[bool]:
    return [answer.lower() in reply.lower() for answer in case.answers]


def reply_to(case: Case, model: Recalling, side: str) -> str:
    """Return the reply of the full cache or ours, as far as it takes to hold all answers."""
    text = model.render(case.messages) + case.reply_prefix
    prompt, offsets = model.encode(text)
    if side == "full" and len(prompt) + case.reply_tokens > model.positions:
        return ""
    replier = model.full if side == "full" else model.ours
    shared = np.searchsorted(offsets[:, 0], text.index(case.shared) + len(case.shared))
    ids = []
    for token in replier.reply(replier.cache_for(prompt, shared), prompt, case.reply_tokens):
        ids.append(token)
        reply = model.tokenizer.decode(ids, skip_special_tokens=True)
        if all(answers_in(reply, case)):
            break
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--tasks", nargs="+", default=list(CASES))
    parser.add_argument("--cases", type=int, help="for each task, in place of its own number")
    parser.add_argument("--only", choices=["full", "ours"], help="to share the work out")
    add_model_arguments(parser)
    args = parser.parse_args()
    model = Recalling(args)
    text = read_text(args.text)
    results = {
        "full": Results("replies", args, of_full_cache=True),
        "ours": Results("replies", args),
    }

    print("| task | answers | full cache | ours | both | both, as a share of the full cache's |")
    print("|---|---|---|---|---|---|")
    for task in args.tasks:
        cases = cases_of(task, args.cases or CASES[task], args.part, text, model)
        is_right = {"full": [], "ours": []}
        for side in [args.only] if args.only else results:
            for case in cases:
                work = functools.partial(reply_to, case, model, side)
                reply = results[side].get(f"{task}: {case.digest}", work)
                is_right[side] += answers_in(reply, case)
        full, ours = map(sum, is_right.values())
        both = sum(a and b for a, b in zip(*is_right.values(), strict=False))
        share = f"{both / full:.2f}" if full and not args.only else ""
        answers = sum(len(case.answers) for case in cases)
        print(f"| {task} | {answers} | {full} | {ours} | {both} | {share} |", flush=True)


if __name__ == "__main__":
    main()
