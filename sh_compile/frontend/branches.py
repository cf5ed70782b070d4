"""A model may spell one function in two ways, on either side of a length."""

import contextlib

from torch import fx

from ..passes import compute_the_same, facts, pipeline, verify_rows
from .model import Captured

MOST_BRANCHES = 8


def past_branches(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule:
    """The understood graph of the longest path that computes the same as all before it."""
    for _ in range(MOST_BRANCHES):
        found = facts(whole)
        if found.limit is None or found.limit != found.branch:
            break
        if (longer := _past_branch(captured, whole)) is None:
            break
        facts(whole := longer).unproved_lengths = found.unproved_lengths
    return whole


def _past_branch(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule | None:
    """Whatever goes wrong on the longer path, the shorter one still holds."""
    last = facts(whole).longest
    with contextlib.suppress(Exception):
        graph, rows = captured.trace(last + 1)
        longer = pipeline.canonicalize(graph)
        are_rows_apart = not isinstance(rows, str) and verify_rows(rows) is None
        if (
            are_rows_apart
            and facts(longer).longest > last
            and compute_the_same(whole, longer, last)
        ):
            return longer
    return None
