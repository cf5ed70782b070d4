"""Documents and questions from a file in the style of SQuAD."""

import itertools
import operator
import random
from collections.abc import Callable, Sequence

from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from ..files import PathLike, parse_json
from .documents import Document, Question


class _Pair(BaseModel):
    question: str
    # SQuAD has a list of answers, which is empty if the paragraph has none.
    answer: str = Field(
        "", validation_alias=AliasChoices("answer", AliasPath("answers", 0, "text"))
    )


class Paragraph(BaseModel):
    context: str
    qas: list[_Pair]


class _Article(BaseModel):
    paragraphs: list[Paragraph]


def read_squad(path: PathLike) -> list[list[Paragraph]]:
    """The paragraphs of each article. The file is a list of articles, or has one as ``data``."""
    content = parse_json(path)
    try:
        listed = content.get("data") if isinstance(content, dict) else content
        articles = [a.paragraphs for a in TypeAdapter(list[_Article]).validate_python(listed)]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "data"
        raise ValueError(f"{path} is not in the style of SQuAD: {place}: {first['msg']}") from error
    if not any(pair.answer for article in articles for p in article for pair in p.qas):
        raise ValueError(f"{path} has no question with an answer")
    return articles


def squad_documents(
    articles: Sequence[list[Paragraph]], encode: Callable[[str], list[int]], length: int, cases: int
) -> list[Document]:
    """The paragraphs in a row, cut to ``length``, with so many questions from all over them."""
    texts = [list[int]()]
    questions = list[tuple[int, Question]]()
    for paragraph in (p for article in articles for p in article):
        depth = len(texts[-1]) / length
        texts[-1] += encode(f"{paragraph.context}\n\n")
        if len(texts[-1]) > length:  # the paragraph is cut, and not asked about
            texts.append([])
            continue
        for pair in (pair for pair in paragraph.qas if pair.answer):
            opening = encode("The answer is")
            answer = encode(f" {pair.answer}")
            questions.append(
                (len(texts) - 1, Question("squad", pair.question, (), opening, answer, depth))
            )
    if not (questions := [(n, q) for n, q in questions if len(texts[n]) > length]):
        raise ValueError(
            f"the SQuAD file's paragraphs give no document of {length} tokens with a question"
        )
    chosen = sorted(random.Random(0).sample(range(len(questions)), min(cases, len(questions))))
    asked = itertools.groupby((questions[i] for i in chosen), key=operator.itemgetter(0))
    return [Document(texts[n][:length], [q for _, q in some]) for n, some in asked]
