"""A model may spell one function in two ways, on either side of a length."""

from torch import fx

from ..errors import UnsupportedModelError
from ..passes import compute_the_same, facts, pipeline, verify_rows
from .model import Captured

MOST_BRANCHES = 8


def past_branches(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule:
    """The understood graph of the longest path that computes the same as all before it."""
    for _ in range(MOST_BRANCHES):
        found = facts(whole)
        if found.limit is None or found.limit != found.branch:
            break
        try:
            graph, rows = captured.trace(found.longest + 1)
            longer = pipeline.understand(graph)
            are_rows_apart = not isinstance(rows, str) and verify_rows(rows) is None
        except UnsupportedModelError:
            break
        is_progress = are_rows_apart and facts(longer).longest > found.longest
        if not is_progress or not compute_the_same(whole, longer, found.longest):
            break
        facts(whole := longer).doubtful_lengths = found.doubtful_lengths
    return whole
