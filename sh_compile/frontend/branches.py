"""A model may spell one function in two ways, on either side of a length or at one length alone.

One that keeps a mask from an earlier call does: it reads the mask where that fits, and makes a new
one elsewhere. A trace holds only up to such a branch, unless the next path computes the same.
"""

import contextlib

from torch import fx

from ..passes import compute_the_same, compute_the_same_at, facts, pipeline
from .model import Captured

MOST_BRANCHES = 8


def past_branches(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule:
    """Return the canonical graph of the longest path that computes the same as all before it."""
    for _ in range(MOST_BRANCHES):
        found = facts(whole)
        if found.branch is None or found.branch.tokens != found.longest:
            break
        if (longer := _past_branch(captured, whole)) is None:
            break
        facts(longer).unproved_lengths = found.unproved_lengths
        whole = longer
    return whole


def _past_branch(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule | None:
    """Return the next path's graph, or None. Whatever goes wrong there, the shorter one holds."""
    last = facts(whole).longest
    with contextlib.suppress(Exception):
        path = captured.tracer.trace(last + 1, may_be_alone=True)
        paths = [path]
        if path.is_alone:
            paths.append(path := captured.tracer.trace(last + 2))
            if not compute_the_same_at(paths[0].graph, path.graph, last + 1):
                return None
        longer = pipeline.canonicalize(path.graph)
        if facts(longer).longest < path.length:
            return None
        if compute_the_same(whole, longer, last) or compute_the_same_at(whole, longer, last):
            for each in paths:
                captured.tracer.prove(each)
            return longer
    return None
