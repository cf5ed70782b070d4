"""Chooses the retriever that a model recalls with."""

from collections.abc import Iterable

from ...layout import Layout
from .attention import AttentionRetriever
from .lexical import LexicalRetriever
from .punctuation import Punctuation
from .retriever import Retriever
from .simhash import SimHashTable


def retriever_for(
    layout: Layout,
    simhash: SimHashTable,
    punctuation: Punctuation,
    message_ends: Iterable[int],
    longest: int | None,
) -> Retriever:
    """Search by attention if the model has retrieval heads, and else by ids alone.

    ``longest`` is the number of positions that the model has, if it states one.
    """
    lexical = LexicalRetriever(simhash, message_ends, layout)
    if layout.index is None:
        return lexical
    return AttentionRetriever(lexical, punctuation, layout, longest)
