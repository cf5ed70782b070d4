"""The task ``squad``: documents and questions from a file in the style of SQuAD."""

import random
from collections.abc import Callable, Sequence

from pydantic import AliasChoices, AliasPath, BaseModel, Field, TypeAdapter, ValidationError

from ..files import PathLike, parse_json
from .documents import Document, Question


class _QuestionAnswer(BaseModel):
    question: str
    # SQuAD has a list of answers, which is empty if the paragraph has none.
    answer: str = Field(
        "", validation_alias=AliasChoices("answer", AliasPath("answers", 0, "text"))
    )


class Paragraph(BaseModel):
    """A paragraph of an article, with the questions about it, under SQuAD's own names."""

    context: str
    qas: list[_QuestionAnswer]


class _Article(BaseModel):
    paragraphs: list[Paragraph]


def read_squad(path: PathLike) -> list[list[Paragraph]]:
    """Return each article's paragraphs. The file is a list of articles, or has one as ``data``."""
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
    """Join paragraphs into documents of ``length`` tokens, and draw ``cases`` of their questions.

    A paragraph that is cut at a document's end is not asked about. Neither are the paragraphs that
    are left over after the last full document.
    """
    contexts = list[list[int]]()
    candidates = list[tuple[int, Question]]()  # each question, after the index of its context
    tokens = list[int]()  # of the context that is being filled
    pending = list[Question]()  # about that context
    for article in articles:
        for paragraph in article:
            depth = len(tokens) / length
            tokens += encode(f"{paragraph.context}\n\n")
            if len(tokens) <= length:
                pending += _questions_about(paragraph, encode, depth)
                continue
            candidates += [(len(contexts), question) for question in pending]
            contexts.append(tokens[:length])
            tokens = []
            pending = []
    if not candidates:
        raise ValueError(
            f"the SQuAD file's paragraphs give no document of {length} tokens with a question"
        )

    drawn = random.Random(0).sample(range(len(candidates)), min(cases, len(candidates)))
    by_context: dict[int, list[Question]] = {}
    for index in sorted(drawn):
        context, question = candidates[index]
        by_context.setdefault(context, []).append(question)
    return [Document(contexts[context], questions) for context, questions in by_context.items()]


def _questions_about(
    paragraph: Paragraph, encode: Callable[[str], list[int]], depth: float
) -> list[Question]:
    """Return those of a paragraph's questions that have an answer."""
    return [
        Question(
            "squad",
            pair.question,
            reply_prefix=encode("The answer is"),
            target=encode(f" {pair.answer}"),
            depth=depth,
        )
        for pair in paragraph.qas
        if pair.answer
    ]
