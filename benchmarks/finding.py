"""How often recall brings the answer's text back, wherever the question stands.

    python benchmarks/finding.py --xquad FILE --locomo FILE [--model NAME] [--part tune]

A case counts by the spans that are back when the reply begins, and again by all that come back
within its first tokens. For XQuAD they must hold the whole answer. For LoCoMo, whose evidence is
whole turns, the score is the share of the evidence's tokens that they hold.

Each case leaves a line in benchmarks/results/finding, and is skipped if that is there.
"""

import argparse
import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import questions
from questions import Question
from recalling import Recalling, Results, add_model_arguments, mean_and_error

from sh_compile.files import parse_json

REPLY_TOKENS = 24
Case = tuple[str, Question, str]  # the row of the table, the question, and its shape


def cases_of(args: argparse.Namespace, model: Recalling) -> Iterator[Case]:
    """Draw each row's questions, and put those about one document together."""

    def drawn(asked: list[Question]) -> list[Question]:
        some = random.Random(0).sample(asked, min(args.cases, len(asked)))
        return sorted(some, key=lambda question: question.document)

    if args.xquad:
        asked = drawn(list(questions.xquad(parse_json(args.xquad), args.part, model.count)))
        for shapes in questions.DOCUMENT_FIRST, questions.QUESTION_FIRST:
            for question, shape in itertools.product(asked, shapes):
                yield f"XQuAD, {shape}", question, shape
    if args.locomo:
        asked = list(questions.locomo(parse_json(args.locomo)["talks"], args.part))
        kinds = [drawn([x for x in asked if x.kind == kind]) for kind in ("one", "several")]
        for question in sorted(kinds[0] + kinds[1], key=lambda question: question.document):
            for shape in questions.LOCOMO_SHAPES:
                yield f"LoCoMo, {question.kind}, {shape}", question, shape


def measure(model: Recalling, question: Question, shape: str, part: Any) -> dict[str, Any]:
    text = model.render(questions.chat(question, shape, part, model.count))
    prompt, offsets = model.encode(text)
    starts, stops = offsets.T - text.index(question.document)
    evidence = [(stops > start) & (starts < stop) for start, stop in question.evidence]

    is_shared = shape in questions.DOCUMENT_FIRST
    shared = np.searchsorted(starts, len(question.document)) if is_shared else 0
    cache = model.ours.cache_for(prompt, shared)
    ids = []
    spans = []  # for each token, those that were back when it was chosen
    for token in model.ours.reply(cache, prompt, REPLY_TOKENS):
        ids.append(token)
        spans.append(cache.recalled[0])

    def score(spans: list[tuple[int, int]]) -> float:
        is_back = np.zeros(len(prompt) + REPLY_TOKENS, bool)
        for start, stop in spans:
            is_back[start:stop] = True
        shares = [is_back[: len(prompt)][tokens].mean() for tokens in evidence]
        return float(np.mean(shares) if question.kind else min(shares) == 1)

    return {
        "at first": score(spans[0]),
        "at all": score([span for back in spans for span in back]),
        "text": model.tokenizer.decode(ids, skip_special_tokens=True),
    }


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
