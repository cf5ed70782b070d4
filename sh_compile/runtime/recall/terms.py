"""What it is worth if a token of a query meets a token of a text. Both are given as ids.

As in BM25, a token that is rare in the text weighs more. A token also matches those that are like
it, such as its other spellings.
"""

import numpy as np

from .simhash import SimHashTable


class TokenMatches:
    """A table of the worth of each match, for a text that is searched in spans of ``length``.

    Only the ids that are like some token of the query matter. Each has a *column* of the tables,
    and all others share column 0. So does ``NO_ID`` (-1), which stands for an image's tokens.
    """

    def __init__(
        self, text: np.ndarray, query: np.ndarray, length: int, simhash: SimHashTable
    ) -> None:
        self._spans_in_text = len(text) / length
        similar = [simhash.similar(token) for token in query.tolist()]
        relevant_ids = np.unique(np.concatenate([ids for ids, _ in similar]))
        self.column_of = np.zeros(simhash.vocab_size + 1, np.intp)  # NO_ID indexes the last entry
        self.column_of[relevant_ids] = np.arange(1, len(relevant_ids) + 1)
        self.text_columns = self.column_of.take(text)

        # Both tables are [query, columns].
        self.similarity = np.zeros((len(query), len(relevant_ids) + 1), np.float32)
        for row, (ids, similarities) in zip(self.similarity, similar, strict=True):
            row[self.column_of[ids]] = similarities
        rarity = self.rarity(np.bincount(self.text_columns, minlength=self.similarity.shape[1]))
        self.worth = self.similarity * np.minimum(rarity, rarity[self.column_of[query], None])

    def rarity(self, counts: np.ndarray) -> np.ndarray:
        """Return the inverse document frequency of terms that occur so often in the text."""
        return np.log1p(self._spans_in_text / np.maximum(counts, 1), dtype=np.float32)

    def pairs(self, tokens: slice) -> np.ndarray:
        """Return [query, tokens]: how well two tokens match, and the tokens before them too."""
        first = max(tokens.start - 1, 0)
        similarity = self.similarity[:, self.text_columns[first : tokens.stop]]
        pairs = np.zeros_like(similarity)
        np.multiply(similarity[1:, 1:], similarity[:-1, :-1], out=pairs[1:, 1:])
        return pairs[:, tokens.start - first :]

    @property
    def worth_of_unique(self) -> float:
        """The worth of meeting the same token, if it occurs only once in the text."""
        return float(self.rarity(np.ones(1))[0])
