"""The one dimension of a tensor that grows with a graph's symbolic size, and what it holds.

The symbolic size is the number of tokens, or in ``verify_rows`` the number of rows of a batch. A
growing dimension may hold several entries for each token. The *run* is how many adjacent entries
belong to one token:

    [T, 2, width] reshaped to [2 * T, width]     a a b b c c     a run of 2
    [2, T, width] reshaped to [2 * T, width]     a b c a b c     a run of 1
"""

import math

from torch.fx import Node

from ..ir.nodes import Size, measure, sizes, source, time_dims


def growing_size(node: Node) -> Size | None:
    """Return the size of the growing dimension, if it is a whole multiple of the symbolic size.

    Return None unless each of the node's results has exactly one such dimension, and all agree.
    """
    val = node.meta["val"]
    found = set()
    for tensor in val if isinstance(val, tuple | list) else [val]:
        growing = [s for s in map(measure, getattr(tensor, "shape", ())) if s.per_token]
        found.add(growing[0] if len(growing) == 1 and not growing[0].fixed else None)
    return found.pop() if len(found) == 1 else None


def run_after_reshape(node: Node, run: int, size: Size) -> int | None:
    """Return the run after a reshape, or None if the reshape gives one token's entries to another.

    ``run`` is that of the operand, and ``size`` is the result's growing size.
    """

    def stride(x: Node) -> int:
        """Return the number of elements in one entry of the growing dimension."""
        return math.prod(s.fixed for s in sizes(x)[time_dims(x)[0] + 1 :])

    if not stride(node):  # the tensor is empty, as the rotary part of a head without RoPE is
        return run
    # A reshape keeps the order in memory, so a token's adjacent elements stay adjacent.
    adjacent_elements = run * stride(source(node))
    new_run, rest = divmod(adjacent_elements, stride(node))
    if rest or not new_run or size.per_token % new_run:
        return None
    return new_run
