"""The task ``squad``: documents and questions from a file in the style of SQuAD."""

import itertools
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
        parsed = TypeAdapter(list[_Article]).validate_python(listed)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "data"
        raise ValueError(f"{path} is not in the style of SQuAD: {place}: {first['msg']}") from error
    articles = [article.paragraphs for article in parsed]
    paragraphs = itertools.chain.from_iterable(articles)
    if not any(pair.answer for paragraph in paragraphs for pair in paragraph.qas):
        raise ValueError(f"{path} has no question with an answer")
    return articles


def squad_documents(
    articles: Sequence[list[Paragraph]], encode: Callable[[str], list[int]], length: int, cases: int
) -> list[Document]:
    """Join paragraphs into documents of ``length`` tokens, and draw ``cases`` of their questions.

    A paragraph that is cut at a document's end is not asked about. Neither are the paragraphs that
    are left over after the last full document.
    """
    documents = _fill_documents(articles, encode, length)
    questions = []  # each with the index of its document
    for index, document in enumerate(documents):
        questions += [(index, question) for question in document.questions]
    if not questions:
        raise ValueError(
            f"the SQuAD file's paragraphs give no document of {length} tokens with a question"
        )

    # The seed is fixed, so that every run asks the same questions.
    drawn = random.Random(0).sample(range(len(questions)), min(cases, len(questions)))
    by_document: dict[int, list[Question]] = {}
    for number in sorted(drawn):
        index, question = questions[number]
        by_document.setdefault(index, []).append(question)
    return [Document(documents[index].tokens, asked) for index, asked in by_document.items()]


def _fill_documents(
    articles: Sequence[list[Paragraph]], encode: Callable[[str], list[int]], length: int
) -> list[Document]:
    """Return documents of ``length`` tokens, with all questions about their whole paragraphs."""
    documents = []
    tokens: list[int] = []  # of the document that is being filled
    questions: list[Question] = []
    for paragraph in itertools.chain.from_iterable(articles):
        depth = len(tokens) / length
        tokens += encode(f"{paragraph.context}\n\n")
        if len(tokens) <= length:
            questions += _questions_about(paragraph, encode, depth)
        else:
            documents.append(Document(tokens[:length], questions))
            tokens = []
            questions = []
    if len(tokens) == length:  # the last paragraph has just filled a document
        documents.append(Document(tokens, questions))
    return documents


def _questions_about(
    paragraph: Paragraph, encode: Callable[[str], list[int]], depth: float
) -> list[Question]:
    """Return those of a paragraph's questions that have an answer.

    ``depth`` is the share of the document that comes before the paragraph. A question is scored by
    teacher forcing: the reply begins with ``reply_prefix``, and the loss is taken on ``target``.
    """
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
