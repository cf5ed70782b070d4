"""Following a model past a branch on the length, if both sides compute the same.

    if len(self.mask) < T:
        self.mask = make_mask(T)

A trace takes one side, and so holds only up to the branch. The next *path*, which is what the model
does just past that length, is traced too. If it computes the same up to there, it replaces the
first, and the limit is gone.

A *canonical graph* runs one whole sequence, and has an ``attention`` node for each attention
operation.
"""

import contextlib

from torch import fx

from ..passes import compute_the_same, compute_the_same_at, facts, pipeline
from .model import Captured

MOST_BRANCHES = 8  # each costs an export


def past_branches(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule:
    """Return the canonical graph of the longest path that computes the same as all before it."""
    for _ in range(MOST_BRANCHES):
        found = facts(whole)
        # Where something else, such as a table's end, sets a lower limit, the branch does not
        # matter.
        if found.branch is None or found.branch.tokens != found.longest:
            break
        if (longer := _past_branch(captured, whole)) is None:
            break
        facts(longer).unproved_lengths = found.unproved_lengths
        whole = longer
    return whole


def _past_branch(captured: Captured, whole: fx.GraphModule) -> fx.GraphModule | None:
    """Return the next path's graph, or None. After any failure, the shorter path's limit stands."""
    last = facts(whole).longest
    with contextlib.suppress(Exception):
        path = captured.tracer.trace(last + 1, may_be_alone=True)
        paths = [path]
        # As after `if len(self.mask) == T`. The path that follows must compute the same there.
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
