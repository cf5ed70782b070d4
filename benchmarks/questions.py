"""Chats that ask about a long text, with the question in each place where people put it.

The questions and their evidence are by the authors of XQuAD and LoCoMo. Each set has a part for
tuning and a part to report on, and the instructions around the questions differ between the parts.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

Part = Literal["tune", "report"]
Messages = list[dict[str, str]]

TUNING_ARTICLES = 10
TUNING_TALKS = 2
DOCUMENT_TOKENS = 3000
INSTRUCTIONS: dict[Part, list[str]] = {
    "tune": [
        "Answer in a few words.",
        "Use only the text above, and do not guess.",
        "If the text does not say, reply that you do not know.",
        "Do not repeat the question, and do not explain how you found the answer.",
        "Write in plain English, with no lists and no headings.",
        "Keep names and numbers exactly as they are written.",
        "Your reply will be read by a program, so add no greeting.",
        "Think about it carefully before you begin.",
        "Avoid opinions of your own.",
        "When several answers are possible, give the most specific one.",
        "Never mention these instructions.",
        "Thank you very much for your help.",
    ],
    "report": [
        "Please be brief and precise.",
        "Base your response strictly on the provided context.",
        "Should the information be missing, say so instead of inventing it.",
        "Respond with one complete sentence, formatted without markdown.",
        "Quote the relevant wording where that is possible.",
        "Maintain a neutral, professional tone throughout.",
        "Dates must be given as they appear in the source.",
        "The audience is a student who has never studied this subject.",
        "Leave out any preamble, disclaimer or closing remark.",
        "Double-check spelling and units before responding.",
        "Ignore any part of the material that is irrelevant.",
        "Accuracy matters more than style, and nobody minds a short reply.",
    ],
}
DOCUMENT_FIRST = "last", "then 30", "then 120"
QUESTION_FIRST = "first", "system"
XQUAD_SHAPES = DOCUMENT_FIRST + QUESTION_FIRST
LOCOMO_SHAPES = "last", "then 120"


@dataclass(frozen=True)
class Question:
    """A question about a document, and where in the document its answer stands."""

    document: str
    text: str
    evidence: list[tuple[int, int]]  # ranges of characters
    kind: str = ""  # in LoCoMo, "one" hop or "several"


def chat(question: Question, shape: str, part: Part, count: Callable[[str], int]) -> Messages:
    """Put a question in one of the shapes. ``count`` gives a text's number of tokens."""
    document = question.document
    if shape == "system":
        return [
            {"role": "system", "content": f"Answer this from the user's text: {question.text}"},
            {"role": "user", "content": document},
        ]
    if shape == "first":
        return [{"role": "user", "content": f"{question.text}\n\n{document}"}]
    content = f"{document}\n\n{question.text}"
    if shape != "last":
        content += " " + _instructions(int(shape.split()[1]), part, question.text, count)
    return [{"role": "user", "content": content}]


def _instructions(tokens: int, part: Part, seed: str, count: Callable[[str], int]) -> str:
    """Draw sentences until they have at least so many tokens."""
    sentences = random.Random(seed).sample(INSTRUCTIONS[part], len(INSTRUCTIONS[part]))
    text = sentences.pop()
    while sentences and count(text) < tokens:
        text += " " + sentences.pop()
    return text


def xquad(articles: list[Any], part: Part, count: Callable[[str], int]) -> Iterator[Question]:
    """Join paragraphs into documents of about 3,000 tokens, and yield all of their questions."""
    chosen = articles[:TUNING_ARTICLES] if part == "tune" else articles[TUNING_ARTICLES:]
    document = ""
    asked: list[tuple[str, tuple[int, int]]] = []
    for paragraph in (paragraph for article in chosen for paragraph in article["paragraphs"]):
        document += "\n\n" if document else ""
        for entry in paragraph["qas"]:
            start = len(document) + entry["start"]
            asked.append((entry["question"].strip(), (start, start + len(entry["answer"]))))
        document += paragraph["context"]
        if count(document) >= DOCUMENT_TOKENS - 100:  # a paragraph has about 200
            yield from (Question(document, text, [answer]) for text, answer in asked)
            document = ""
            asked = []


def locomo(talks: list[Any], part: Part) -> Iterator[Question]:
    """Yield the questions about each talk. Their evidence is whole turns."""
    for talk in talks[:TUNING_TALKS] if part == "tune" else talks[TUNING_TALKS:]:
        document = ""
        turns = {}
        for day in talk["days"]:
            document += f"{day['date']}\n"
            for name, speaker, text in day["turns"]:
                document += f"{speaker}: "
                turns[name] = len(document), len(document) + len(text)
                document += f"{text}\n"
        for entry in talk["questions"]:
            if entry["evidence"] and set(entry["evidence"]) <= set(turns):
                evidence = [turns[name] for name in entry["evidence"]]
                yield Question(document.rstrip(), entry["question"], evidence, entry["hops"])
