"""Telling apart models that have the same weights, but another activation, epsilon or order."""

import statistics
from typing import NamedTuple


class LogitFingerprint(NamedTuple):
    """A few logits of fixed tokens, by which a saved cache knows the graph that it came from."""

    logits: tuple[float, ...]  # a few, of fixed tokens
    tolerance: float  # for the rounding of other machines and releases

    def is_like(self, other: "LogitFingerprint") -> bool:
        """Return whether the median difference is within rounding noise.

        A maximum would not do, since rounding may send a token to another expert.
        """
        gaps = [abs(a - b) for a, b in zip(self.logits, other.logits, strict=False)]
        return bool(gaps) and statistics.median(gaps) <= max(self.tolerance, other.tolerance)
