"""Finds the spans of a text that match a query, where both are token ids.

A *span* is a run of tokens of a fixed length. One pass over the text finds the most promising
spans, the *candidates*, and only those are scored in full.

As in BM25, a rare term weighs more, and a term counts once in a span. The *terms* are the query's
tokens, which also match similar tokens, and the query's pairs of neighbouring tokens.
"""

import itertools

import numpy as np

from .blas import without_blas_threads
from .simhash import SimHashTable
from .terms import TokenMatches

CANDIDATES = 256
STRIDES = 8  # a span may begin at each eighth of its length
# What a match is worth at each share of the way through a span. A match near the middle is best,
# since the text around it must fit into the span too, and above all the text that follows it.
TAPER_AT = 0, 0.15, 0.35, 0.6, 0.8, 1
TAPER = 0.6, 0.95, 1, 0.9, 0.5, 0.1
PAIR_WEIGHT = 0.25  # beside that of a single token
# A term weighs half if it stands so many tokens before the query's end. Where the real question
# begins is not known, so each of the spans that are chosen uses another of these.
HALF_LIVES = 10, 20, 6, 40
ANSWERED = 0.5  # what is left of a term's weight once a chosen span holds it


def taper(length: int) -> np.ndarray:
    """Return what a match is worth at each token of a span."""
    return np.interp(np.linspace(0, 1, length), TAPER_AT, TAPER).astype(np.float32)


class Search:
    """The scores of the spans of ``length`` tokens in ``text``, for one query.

    The text may hold ``NO_ID`` (-1), as for an image's tokens. No span that holds one is chosen.
    """

    def __init__(
        self, text: np.ndarray, query: np.ndarray, length: int, simhash: SimHashTable
    ) -> None:
        self.length = length
        self.matches = TokenMatches(text, query, length, simhash)
        text_columns = self.matches.text_columns
        self.worth = self.matches.worth.copy()  # [query, columns]
        is_repeated_later = np.triu(query[:, None] == query, 1).any(1)
        self.worth[is_repeated_later] = 0  # a token counts once, at its last place in the query

        token_ages = np.arange(len(query), dtype=np.float32)[::-1]
        self.term_ages = np.concatenate([token_ages, token_ages[1:]])  # the tokens, then the pairs
        column_worth = (self.worth * 0.5 ** (token_ages[:, None] / HALF_LIVES[1])).max(0)
        self.starts = self._candidates(column_worth.take(text_columns))
        candidate_tokens = self.starts[:, None] + np.arange(length)
        self.has_ids = (text[candidate_tokens] >= 0).all(1)

        token_scores, pair_matches = self._matches(text_columns[candidate_tokens])
        # Candidates overlap, so one occurrence of a pair is in up to STRIDES of them.
        spans_with_pair = (pair_matches > 0).sum(1) / STRIDES
        self.pair_worth = PAIR_WEIGHT * self.matches.rarity(spans_with_pair)[:, None]
        # [terms, candidates]
        self.term_scores = np.concatenate([token_scores, pair_matches * self.pair_worth])

    def best(self, count: int) -> list[int]:
        """Return the starts of up to so many spans that do not overlap, the best first."""
        chosen = []
        term_weights = np.ones(len(self.term_scores), np.float32)
        best_term_scores = self.term_scores.max(1) + 1e-9  # a divisor below, so never zero
        is_free = self.has_ids.copy()
        for half_life in itertools.islice(itertools.cycle(HALF_LIVES), count):
            recency = 0.5 ** (self.term_ages / half_life)
            scores = (term_weights * recency) @ self.term_scores * is_free
            best = scores.argmax()
            if scores[best] <= 0:
                break
            chosen.append(int(self.starts[best]))
            is_free &= abs(self.starts - self.starts[best]) >= self.length
            term_weights *= 1 - (1 - ANSWERED) * self.term_scores[:, best] / best_term_scores
        return chosen

    def scores(self, spans: np.ndarray) -> np.ndarray:
        """Score any spans [spans, length]. A match of the query's last token, if unique, is 1."""
        token_scores, pair_matches = self._matches(self.matches.column_of[spans])
        term_scores = np.concatenate([token_scores, pair_matches * self.pair_worth])
        recency = 0.5 ** (self.term_ages / HALF_LIVES[0])
        return recency @ term_scores / self.matches.worth_of_unique

    @without_blas_threads()
    def _candidates(self, token_worth: np.ndarray) -> np.ndarray:
        """Return the starts of the spans whose tokens are worth most in sum, the newest first."""
        stride = max(self.length // STRIDES, 1)
        blocks = token_worth[: len(token_worth) // stride * stride].reshape(-1, stride)
        block_sums = blocks @ np.ones(stride, np.float32)
        span_sums = np.convolve(block_sums, np.ones(self.length // stride, np.float32), "valid")
        top = np.argpartition(-span_sums, min(CANDIDATES, len(span_sums)) - 1)[:CANDIDATES]
        last_start = len(token_worth) - self.length
        return np.minimum(np.sort(top)[::-1] * stride, last_start)

    def _matches(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each span's best match for each token of the query, and for each of its pairs.

        ``spans`` [spans, length] holds columns. The results are [terms, spans].
        """
        weights = taper(self.length)[:, None]
        is_equal = (self.matches.similarity == 1).take(spans.T, 1)  # [query, length, spans]
        pairs = (is_equal[:-1, :-1] & is_equal[1:, 1:]) * weights[1:]
        worth = self.worth.take(spans.T, 1)
        worth *= weights
        return worth.max(1), pairs.max(1, initial=0)
