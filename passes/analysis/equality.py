"""Value numbering: which nodes, of one graph or of several, are sure to compute the same.

A node's *spelling* is its operation and its arguments, with each operand replaced by that operand's
number. Nodes with one spelling get one number. Different numbers prove nothing.
"""

import hashlib
from collections.abc import Hashable

import torch
from torch import fx, nn
from torch.fx import Node

from sh_compile.ops.attention import attention
from ..ir import graphs
from ..ir.meta import LONGEST
from ..ir.nodes import as_size, is_size, site_form, source


class Spellings:
    """Gives equal nodes equal numbers, for sequences of up to ``longest`` tokens."""

    def __init__(self, longest: int = LONGEST) -> None:
        self.longest = longest
        self.numbers: dict[Node, int] = {}
        self.spellings: dict[Hashable, int] = {}

    def of(self, node: Node) -> int:
        """Return a node's number."""
        for n in () if node in self.numbers else graphs.ancestors([node]):
            if n not in self.numbers:
                self.numbers[n] = self.spellings.setdefault(self._spell(n), len(self.spellings))
        return self.numbers[node]

    def _spell(self, node: Node) -> Hashable:
        """Return a node's spelling. Its operands must have their numbers."""
        if node.op == "get_attr":
            x = graphs.attribute(graphs.owner(node), node)
            if isinstance(x, nn.Parameter):
                return id(x)
            # Each trace makes its own copy of a constant such as a mask, so the bytes count.
            content = x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return x.shape, x.dtype, hashlib.sha256(content).digest()
        if is_size(node) and node.target is torch.ops.aten.sym_size.int:
            return as_size(node)
        kwargs = node.kwargs
        if node.target is attention:  # a window that no sequence outgrows hides nothing
            form = site_form(node)
            window, span = (n if n and n < self.longest else None for n in (form.window, form.span))
            kwargs = form._replace(window=window, span=span)._asdict()
        return node.target, repr(fx.map_arg((node.args, kwargs), lambda n: f"%{self.numbers[n]}"))


def compute_the_same(a: fx.GraphModule, b: fx.GraphModule, longest: int) -> bool:
    """Return whether two graphs' logits have one spelling, up to ``longest`` tokens."""
    spellings = Spellings(longest)
    return len({spellings.of(source(gm.graph.output_node())) for gm in (a, b)}) == 1
