"""Find the spans of a text that a query calls for.

The ids are their own index: one pass over them finds the most promising spans, and only those are
scored in full. As in BM25, a rare term weighs more, and a term counts once in a span. The terms are
the query's tokens, which also match tokens that are like them, and its pairs of tokens.
"""

import itertools

import numpy as np

from .simhash import SimHashTable

CANDIDATES = 256  # spans that are scored in full
STRIDES = 8  # a span may begin at each eighth of its length
# What a match is worth at each share of the way through a span. The text around it must fit too,
# and above all what follows it.
TAPER = (0, 0.15, 0.35, 0.6, 0.8, 1), (0.6, 0.95, 1, 0.9, 0.5, 0.1)
PAIRS = 0.25  # the weight of a pair, beside that of a token
# Where a question begins is not known. So each span is chosen with another number of tokens, after
# which an earlier term of the query weighs half.
HALF_LIVES = 10, 20, 6, 40
ANSWERED = 0.5  # what is left of a term's weight once a chosen span has it


class Search:
    """Of the spans of ``length`` tokens in ``text``, for one query."""

    def __init__(
        self, text: np.ndarray, query: np.ndarray, length: int, simhash: SimHashTable
    ) -> None:
        self.length = length
        self.spans_in_text = len(text) / length
        # Of the vocabulary, only ids that are like some token of the query get a column but 0.
        alike = [simhash.alike(token) for token in query.tolist()]
        ids = np.unique(np.concatenate([ids for ids, _ in alike]))
        self.columns = np.zeros(len(simhash.signatures), np.intp)
        self.columns[ids] = np.arange(1, len(ids) + 1)
        self.match = np.zeros((len(query), len(ids) + 1), np.float32)
        for row, (ids, degrees) in zip(self.match, alike, strict=True):
            row[self.columns[ids]] = degrees

        coded = self.columns[text]
        rarity = self._rarity(np.bincount(coded, minlength=self.match.shape[1]))
        ages = np.arange(len(query), dtype=np.float32)[::-1]
        self.ages = np.concatenate([ages, ages[1:]])  # of the tokens, and then of the pairs
        self.worth = self.match * np.minimum(rarity, rarity[self.columns[query], None])
        self.worth[[token in query[i + 1 :] for i, token in enumerate(query)]] = 0  # repeats

        self.starts = self._candidates(
            (self.worth * 0.5 ** (ages[:, None] / HALF_LIVES[1])).max(0)[coded]
        )
        tokens, pairs = self._matches(coded[self.starts[:, None] + np.arange(length)])
        in_spans = (pairs > 0).sum(1) / STRIDES
        self.pair_worth = PAIRS * self._rarity(in_spans)[:, None]
        self.terms = np.concatenate([tokens, pairs * self.pair_worth])  # [terms, candidates]

    def best(self, count: int) -> list[int]:
        """The starts of up to so many spans that do not overlap, the best first."""
        chosen = []
        weights = np.ones(len(self.terms), np.float32)
        free = np.ones(len(self.starts), bool)
        most = self.terms.max(1) + 1e-9
        for half_life in itertools.islice(itertools.cycle(HALF_LIVES), count):
            scores = (weights * 0.5 ** (self.ages / half_life)) @ self.terms * free
            if scores[best := scores.argmax()] <= 0:
                break
            chosen.append(int(self.starts[best]))
            free &= abs(self.starts - self.starts[best]) >= self.length
            weights *= 1 - (1 - ANSWERED) * self.terms[:, best] / most
        return chosen

    def scores(self, spans: np.ndarray) -> np.ndarray:
        """Of any spans, [spans, length]. The query's last token scores 1 if it is unique."""
        tokens, pairs = self._matches(self.columns[spans])
        terms = np.concatenate([tokens, pairs * self.pair_worth])
        return 0.5 ** (self.ages / HALF_LIVES[0]) @ terms / self._rarity(np.ones(1))

    def _rarity(self, counts: np.ndarray) -> np.ndarray:
        return np.log1p(self.spans_in_text / np.maximum(counts, 1), dtype=np.float32)

    def _candidates(self, worth: np.ndarray) -> np.ndarray:
        """The starts of the spans whose tokens are worth most in sum."""
        stride = max(self.length // STRIDES, 1)
        last = len(worth) - self.length
        blocks = worth[: len(worth) // stride * stride].reshape(-1, stride) @ np.ones(stride, "f")
        sums = np.convolve(blocks, np.ones(self.length // stride, "f"), "valid")
        top = np.argpartition(-sums, min(CANDIDATES, len(sums)) - 1)[:CANDIDATES]
        return np.minimum(np.sort(top)[::-1] * stride, last)  # the newer wins a tie

    def _matches(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The best match in each span [spans, length] for each token, and for each pair."""
        taper = np.interp(np.linspace(0, 1, self.length), *TAPER).astype(np.float32)[:, None]
        match = (self.match == 1)[:, spans.T]  # [query, length, spans]
        pairs = (match[:-1, :-1] & match[1:, 1:]) * taper[1:]
        return (self.worth[:, spans.T] * taper).max(1), pairs.max(1, initial=0)
