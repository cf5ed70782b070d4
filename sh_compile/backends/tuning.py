"""Choose how to multiply a few rows by the weights, by timing it on the machine at hand."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.products import linear_in_slabs

MOST_ROWS = 64  # with more, arithmetic and not memory sets the pace, and plain `linear` is good
SAMPLE_BYTES = 2**27  # more than a processor's caches hold, as a model's weights are
MARGIN = 1.15  # a close race goes to the earlier arrangement, so that processes agree


def choose_slabs(weights: Sequence[Tensor], rows: int) -> int | None:
    """The ``slabs`` of ``linear_in_slabs`` to use, or None for plain ``linear``."""
    totals = list(itertools.accumulate(weight.nbytes for weight in weights))
    if rows > MOST_ROWS or not weights or not weights[0].is_cpu or totals[-1] < SAMPLE_BYTES / 8:
        return None
    sample = weights[: 1 + sum(total < SAMPLE_BYTES for total in totals)]
    inputs = [weight.new_ones(rows, weight.shape[1]) for weight in sample]

    def seconds(slabs: int | None) -> float:
        start = time.perf_counter()
        for x, weight in zip(inputs, sample, strict=True):
            if slabs is None:
                torch.nn.functional.linear(x, weight)
            else:
                linear_in_slabs(x, weight, None, slabs)
        return time.perf_counter() - start

    candidates = list(dict.fromkeys([None, torch.get_num_threads(), 1]))
    rounds = [list(map(seconds, candidates)) for _ in range(5)]
    best = list(map(min, zip(*rounds, strict=True)))
    return next(c for c, taken in zip(candidates, best, strict=True) if taken <= MARGIN * min(best))
