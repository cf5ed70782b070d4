"""Which elements of a tensor are the same value, however the model copied them about.

    k                            [[0, 1], [2, 3]]
    k.repeat_interleave(2, 0)    [[0, 1], [0, 1], [2, 3], [2, 3]]    so heads 0 and 1 are one

Every element gets a number. Operations that move data move the numbers, pointwise operations hash
them, and any other operation issues new ones. Equal numbers prove equal values. That is how
repeated KV heads, keys shared among layers and latent attention are found, whatever code the model
has for them.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from ..ir import graphs, nodes
from ..ir.nodes import TOKENS, dtype, is_pointwise, is_size, measure, op, sizes, time_dims
from .mixing import mixes_time

LENGTH = 2  # of the sequence on which numbers are worked out; at 1, squeeze would remove time
# The hash multiplies by the constant of Knuth's 64-bit generator, and folds the high bits down.
HASH_MULTIPLIER = 6364136223846793005
HASH_SHIFT = 29
MOVES = frozenset({
    "reshape", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze", "slice", "select",
    "cat", "stack", "split", "split_with_sizes", "unbind", "repeat", "repeat_interleave",
    "slice_scatter", "select_scatter", "index", "index_select",
})  # fmt: skip


class Provenance:
    """Numbers the elements of one graph's tensors, so that equal numbers prove equal values."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.gm = gm
        self.varying = graphs.descendants(gm, [graphs.placeholder(gm, "tokens")], sizes=True)
        self.numbers: dict[Node, Any] = {}
        self.issued = 0

    def of(self, node: Node) -> Any:
        """Return the numbers of a node's elements, in a tensor of its shape."""
        if node not in self.numbers:
            self.numbers[node] = self._number(node)
        return self.numbers[node]

    def of_token(self, node: Node) -> Tensor:
        """Return the numbers of the first token's elements, without the time dimension."""
        return self.of(node).select(time_dims(node)[0], 0)

    def lineage(self, node: Node) -> list[Node]:
        """Return the tensors with a vector for each token whose numbers went into a node's."""
        timed = [n for n in sorted(graphs.reachable([node], self._parents)) if nodes.is_tensor(n)]
        return [n for n in timed if [size for size in sizes(n) if size.per_token] == [TOKENS]]

    def holder(self, node: Node, wanted: Tensor) -> Node | None:
        """Return a tensor in a node's lineage whose first token has just the numbers ``wanted``.

        Of several, the one with the narrowest dtype is taken, and then the earliest. For repeated
        keys, that is the tensor before the repeat, which is the one to cache.
        """
        flat = wanted.flatten()
        holders = [n for n in self.lineage(node) if torch.equal(self.of_token(n).flatten(), flat)]
        return min(holders, key=lambda n: dtype(n).itemsize, default=None)

    def _parents(self, node: Node) -> list[Node]:
        """Return the operands whose numbers go into a node's, or [] if the node gets new ones."""
        if node.op != "call_function" or node not in self.varying or mixes_time(node):
            return []
        inputs = [n for n in node.all_input_nodes if not nodes.is_number(n)]
        if op(node) == "getitem":
            return inputs if op(inputs[0]) in MOVES else []
        if op(node) in ("index", "index_select", "repeat_interleave"):
            return inputs[:1] if self.varying.isdisjoint(inputs[1:]) else []
        return inputs if op(node) in MOVES or is_pointwise(node) else []

    def _number(self, node: Node) -> Any:
        parents = self._parents(node)
        if not parents:
            shape = [size.per_token * LENGTH + size.fixed for size in sizes(node)]
            start = self.issued
            self.issued = self.issued + math.prod(shape)
            return torch.arange(start, self.issued).reshape(shape)
        if op(node) == "_to_copy" and dtype(node).is_floating_point:
            return self.of(parents[0])  # a cast counts as a copy, so `holder` can look behind it
        if is_pointwise(node):
            self.issued += 1
            mixed = torch.tensor(self.issued)
            for parent in parents:
                mixed = (mixed + self.of(parent)) * HASH_MULTIPLIER  # wraps around
                mixed = mixed ^ (mixed >> HASH_SHIFT)
            return mixed

        # The operation only moves data, so it is run on the numbers themselves.
        def argument(n: Node) -> Any:
            if is_size(n):
                size = measure(n.meta["val"])
                return size.per_token * LENGTH + size.fixed
            return self.of(n) if n in parents else graphs.compute(self.gm, n).cpu()

        args, kwargs = fx.map_arg((node.args, node.kwargs), argument)
        return node.target(*args, **kwargs)  # type: ignore[operator]
