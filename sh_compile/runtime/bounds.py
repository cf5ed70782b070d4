"""The token ids and the lengths that a model can take."""

from typing import NamedTuple

import numpy as np

from ..report import Limit


class Bounds(NamedTuple):
    """A model's vocabulary, and its two limits on the length of a sequence."""

    vocab_size: int
    limit: Limit | None = None  # past it the graph is not the model, as when a position table ends
    context_length: int | None = None  # what the model was trained for

    @property
    def longest(self) -> int | None:
        """The smaller of the two limits, or None if the model has neither."""
        lengths = self.context_length, self.limit.tokens if self.limit else None
        return min(filter(None, lengths), default=None)

    def check_ids(self, ids: np.ndarray) -> None:
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if len(outside):
            raise ValueError(
                f"token id {int(outside[0])} is outside the vocabulary (0 to {self.vocab_size - 1})"
            )

    def check(self, tokens: int) -> None:
        """Raise if a sequence of so many tokens would pass the model's position limit."""
        if self.limit is not None and tokens > self.limit.tokens:
            raise ValueError(
                f"the sequence would reach {tokens} tokens, but this model's position limit is "
                f"{self.limit.tokens}: {self.limit.reason}"
            )
