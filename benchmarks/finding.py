"""How often recall brings the answer's text back, wherever the question stands.

    python benchmarks/finding.py --xquad FILE --locomo FILE [--model NAME] [--part tune]

A case counts by the spans that are back when the reply begins, and again by all that come back
within its first tokens. For XQuAD they must hold the whole answer. For LoCoMo, whose evidence is
whole turns, the score is the share of the evidence's tokens that they hold.

Each case leaves a line in benchmarks/results/finding, and is skipped if that is there.
"""

import argparse
import functools
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import questions
from questions import Question
from recalling import Recalling, Results, add_model_arguments, mean_and_error

from sh_compile.files import parse_json
from sh_compile.runtime import Cache
from sh_compile.runtime.recall import QUESTION

REPLY_TOKENS = 24
Case = tuple[str, Question, str]  # the row of the table, the question, and its shape


def cases_of(args: argparse.Namespace, model: Recalling) -> Iterator[Case]:
    """Draw each row's questions, and put those about one document together."""

    def drawn(asked: list[Question]) -> list[Question]:
        some = random.Random(0).sample(asked, min(args.cases, len(asked)))
        return sorted(some, key=lambda question: question.document)

    if args.xquad:
        for question in drawn(
            list(questions.xquad(parse_json(args.xquad), args.part, model.count))
        ):
            for shape in questions.XQUAD_SHAPES:
                yield f"XQuAD, {shape}", question, shape
    if args.locomo:
        asked = list(questions.locomo(parse_json(args.locomo)["talks"], args.part))
        kinds = [drawn([x for x in asked if x.kind == kind]) for kind in ("one", "several")]
        for question in sorted(kinds[0] + kinds[1], key=lambda question: question.document):
            for shape in questions.LOCOMO_SHAPES:
                yield f"LoCoMo, {question.kind}, {shape}", question, shape


def measure(model: Recalling, question: Question, shape: str, part: Any) -> dict[str, Any]:
    text = model.render(questions.chat(question, shape, part, model.count))
    encoded = model.tokenizer(text, return_offsets_mapping=True, add_special_tokens=False)
    prompt = np.array(encoded["input_ids"])
    starts, stops = np.array(encoded["offset_mapping"]).T - text.index(question.document)
    evidence = [(stops > start) & (starts < stop) for start, stop in question.evidence]

    # Prompts that begin with the same document share its prefill, which changes nothing.
    cache = None
    if shape not in ("first", "system"):
        shared = int(np.searchsorted(starts, len(question.document))) - QUESTION
        cache = prefilled(model, tuple(prompt[:shared].tolist())).clone()
    reply = model.reply(prompt, REPLY_TOKENS, cache)

    def score(spans: list[tuple[int, int]]) -> float:
        is_back = np.zeros(len(prompt) + REPLY_TOKENS, bool)
        for start, stop in spans:
            is_back[start:stop] = True
        shares = [is_back[: len(prompt)][tokens].mean() for tokens in evidence]
        return float(np.mean(shares) if question.kind else min(shares) == 1)

    return {"at first": score(reply.first_spans), "at all": score(reply.spans), "text": reply.text}


@functools.lru_cache(1)
def prefilled(model: Recalling, ids: tuple[int, ...]) -> Cache:
    cache = model.lm.new_cache()
    model.lm.engine.feed(cache, [ids], np.ones((1, len(ids)), bool), keep=1)
    return cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xquad")
    parser.add_argument("--locomo")
    parser.add_argument("--shapes", nargs="+", default=questions.XQUAD_SHAPES)
    parser.add_argument("--cases", type=int, default=60)
    add_model_arguments(parser)
    args = parser.parse_args()
    model = Recalling(args)
    results = Results("finding", args)
    rows = defaultdict(list)
    for row, question, shape in cases_of(args, model):
        if shape in args.shapes:
            work = functools.partial(measure, model, question, shape, args.part)
            rows[row].append(results.get(f"{row}: {question.text}", work))

    print("| row | cases | when the reply begins | within the reply |\n|---|---|---|---|")
    for row, scores in sorted(rows.items()):
        first, ever = (mean_and_error([x[key] for x in scores]) for key in ("at first", "at all"))
        print(f"| {row} | {len(scores)} | {first} | {ever} |")


if __name__ == "__main__":
    main()
