"""Gives the best spans an attention *bias* if they lie among like rows, so that they are read.

In a table or a log the other spans and the newest tokens all resemble the row that is asked for. A
model then often copies from the wrong row, although the search has told them apart. So the best
spans get a bias: a number that is added to every query's scores for their tokens.

Prose gets none. There a bias makes a reply retell the span, and prefer a fact to its correction,
which matches the question less well. Nor does a span that scores little get any, as when the prompt
asks for no row in particular.
"""

import itertools

import numpy as np

from ..sequence import Span
from .attention_search import Found

LARGEST_BIAS = 1.25
SURE_SCORE = 30  # most questions about a text score more; other requests score under half of it
LEAST_SHARE = 0.5  # of the best score, or of a sure one; from there the bias rises
# A span is among like rows if this share of its pairs of tokens recur within so many spans' lengths
# of it. The share is about 0.15 in a novel, 0.3 in WikiText, and 0.5 to 0.8 in tables.
LEAST_RECURRING = 0.4
REACH = 2


def emphasized(found: list[Found], text: np.ndarray, length: int) -> list[Span]:
    """Return the spans of one search of ``text``, the best of which is first, with their biases."""
    if not found or _recurring_share(text, found[0].start, length) < LEAST_RECURRING:
        return [Span(span.start) for span in found]
    shares = [span.score / max(found[0].score, SURE_SCORE) for span in found]
    biases = np.interp(shares, [LEAST_SHARE, 1], [0, LARGEST_BIAS])
    return [Span(span.start, float(bias)) for span, bias in zip(found, biases, strict=True)]


def _recurring_share(text: np.ndarray, start: int, length: int) -> float:
    """Return the share of a span's pairs of neighbouring tokens that the text around it has too."""

    def pairs(first: int, stop: int) -> list[tuple[int, int]]:
        return list(itertools.pairwise(text[max(first, 0) : stop].tolist()))

    stop = start + length
    around = {*pairs(start - REACH * length, start), *pairs(stop, stop + REACH * length)}
    return sum(pair in around for pair in pairs(start, stop)) / length
