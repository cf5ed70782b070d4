"""The one dimension of a tensor that grows with a graph's symbolic size, and what it holds.

Such a dimension may hold several entries for each token, or for each row. A *run* is the number of
them that are adjacent.
"""

import math

from torch.fx import Node

from ..ir.nodes import Size, measure, sizes, source, time_dims


def growing_size(node: Node) -> Size | None:
    """Return the one growing size of a node's results, if it is a multiple of the symbol."""
    val = node.meta["val"]
    found = set()
    for tensor in val if isinstance(val, tuple | list) else [val]:
        growing = [s for s in map(measure, getattr(tensor, "shape", ())) if s.per_token]
        found.add(growing[0] if len(growing) == 1 and not growing[0].fixed else None)
    return found.pop() if len(found) == 1 else None


def run_after_reshape(node: Node, run: int, size: Size) -> int | None:
    """Return the run after a reshape, or None if that cuts through what belongs together."""

    def behind(x: Node) -> int:
        return math.prod(s.fixed for s in sizes(x)[time_dims(x)[0] + 1 :])

    if not behind(node):  # it is empty, as the rotary part of a head without RoPE is
        return run
    run, rest = divmod(run * behind(source(node)), behind(node))
    return None if rest or not run or size.per_token % run else run
