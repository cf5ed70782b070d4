"""What a tensor holds along the rows of a batch. ``verify_rows`` works that out for each node.

It reads a trace in which the symbolic size is the number of rows, and not that of tokens. So here
``time_dims`` gives the dimension of the rows, and ``per_token`` means "for each row".
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..analysis.growing import growing_size
from ..ir.nodes import arguments, op, source, time_dims

MIXES = "a row's logits depend on the other rows of its batch"
COUNTS = "a row's logits depend on the number of rows in its batch, or on its place among them"

RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as", "reshape_as")
COPIES = ("to", "type_as", "contiguous", "detach", "alias", "dropout", "copy", "fill", "zero")
BROADCASTS = ("expand", "expand_as", "repeat", "broadcast_to")
# These read only the shape or the dtype of their second operand.
LIKE_ANOTHER = ("view_as", "reshape_as", "expand_as", "type_as")


class Kind(Enum):
    """How a tensor's entries depend on their row."""

    ALIKE = auto()  # the same in all rows, as a causal mask is
    NUMBERS = auto()  # arange(rows), which is harmless only where each row picks itself by it
    OFFSETS = auto()  # integers computed from the rows' numbers, as to index a flattened batch
    OWN = auto()  # each entry is computed from its own row alone


class Rows(NamedTuple):
    """What is known of a tensor that has a dimension of rows."""

    kind: Kind
    run: int = 1  # how many adjacent entries along the dimension belong to one row


class NoRuleError(Exception):
    """No rule tells whether an operation keeps the rows apart."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


def name_of(node: Node) -> str:
    """Return the name of a node's operation, whether it works in place or not."""
    return op(node).removesuffix("_")


def values_read(node: Node) -> list[Node]:
    """Return the operands whose values a node reads."""
    return [source(node)] if name_of(node) in LIKE_ANOTHER else node.all_input_nodes


def per_row(node: Node) -> int:
    """Return how many entries each row has along the dimension that grows with the batch."""
    if (size := growing_size(node)) is None:
        raise NoRuleError(node)
    return size.per_token


def takes_count(node: Node) -> bool:
    """Return whether the number of rows is among a node's arguments, other than as a size."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    named = arguments(node)
    sizes = ["size", "sizes", "shape", "repeats", "output_size"]
    if op(node) == "slice" and time_dims(node) == time_dims(source(node)):  # x[:B]
        sizes.append("end")
    values = tree_leaves([x for name, x in named.items() if name not in sizes])
    symbolic = (x for x in values if isinstance(x, torch.SymInt | torch.SymFloat))
    return any(x.node.expr.free_symbols for x in symbolic)
