"""Telling apart models that have the same weights, but another activation, epsilon or order."""

import statistics
from typing import NamedTuple

# Two roundings of one model's weights to 4 bits differ by less, as a share of the logits' spread.
# Unrelated logits differ by about 1.
WEIGHT_ROUNDING = 0.5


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

    def allowing_for_weight_rounding(self) -> "LogitFingerprint":
        """Return a fingerprint that is also like those of other quantizations of the model."""
        spread = statistics.pstdev(self.logits)
        return self._replace(tolerance=max(self.tolerance, WEIGHT_ROUNDING * spread))
