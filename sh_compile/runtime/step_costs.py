"""What a decode step costs when it also verifies drafted tokens, where a plain one costs 1.

The cost decides how long drafts are, and their lengths change how logits are rounded. So that a
call gives the same reply each time, the cost is assumed. It is also timed, but the assumption is
only raised when it is far too low, as it may be for a mixture of experts, and by a power of two.
Where it is too high, longer drafts would gain little.
"""

import math
import statistics
import threading
from collections import defaultdict, deque

TOKEN_COST = 0.2  # of each further token, beside the one that has the weights read
UNTIMED_OVERHEAD = 1.0  # of a step with a draft, where no timing would notice that it is slow
SAMPLES = 9  # a correction follows the median of so many steps
TOLERANCE = 1.7  # the factor by which they must differ from the assumption
RECENT_STEPS = 16  # a step is compared only with plain ones that came so shortly before it


class StepCosts:
    """One engine's costs, which its threads share."""

    def __init__(self, *, is_timed: bool) -> None:
        """Ranks must all decide alike, and a GPU's steps do not wait, so neither may be timed."""
        self.is_timed = is_timed
        self._lock = threading.Lock()
        self._recent = deque[tuple[int, int, float]](maxlen=RECENT_STEPS)  # (rows, width, seconds)
        # By the size of the step:
        self._corrections: dict[tuple[int, int], float] = {}
        self._samples = defaultdict[tuple[int, int], list[float]](list)

    def cost(self, rows: int, width: int) -> float:
        """Return the time of a step on [rows, width] tokens, over that of one on [rows, 1]."""
        if width > 1 and not self.is_timed:
            return 1 + UNTIMED_OVERHEAD + _assumed_extra(rows, width)
        return 1 + self._corrections.get(_size(rows, width), 1) * _assumed_extra(rows, width)

    def observe(self, rows: int, width: int, seconds: float) -> None:
        """Take note of the time that a decode step has taken."""
        with self._lock:
            self._recent.append((rows, width, seconds))
            if width > 1:
                plain = [taken for *shape, taken in self._recent if shape == [rows, 1]]
                if plain:
                    extra = seconds / statistics.median_low(plain) - 1
                    self._add_sample(_size(rows, width), extra / _assumed_extra(rows, width))

    def _add_sample(self, size: tuple[int, int], factor: float) -> None:
        self._samples[size].append(factor)
        if len(self._samples[size]) < SAMPLES:
            return
        measured = max(statistics.median(self._samples.pop(size)), 1)
        if not 1 / TOLERANCE < measured / self._corrections.get(size, 1) < TOLERANCE:
            self._corrections[size] = 2.0 ** round(math.log2(measured))


def _assumed_extra(rows: int, width: int) -> float:
    """Padding costs as much as a real token, and the plain step has paid for its other rows."""
    return TOKEN_COST * rows * (width - 1) / (1 + TOKEN_COST * (rows - 1))


def _size(rows: int, width: int) -> tuple[int, int]:
    """Steps share a correction if their sizes round up to the same powers of two."""
    return (rows - 1).bit_length(), (width - 1).bit_length()
