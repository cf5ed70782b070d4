"""Give each of our own nodes the first lowering of the table that suits it and the back end.

budgeted_attention(...)     ->     attend(...)
track_importance(...)              tally_votes(...)
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import fx
from torch.fx import Node

from sh_compile.ops.attention import BUDGETED_ATTENTION, attend
from sh_compile.ops.importance import TRACK_IMPORTANCE, tally_votes
from sh_compile.ops.slots import SCATTER_SLOTS, write_slots
from ..ir import graphs

BackEnd = Literal["torch", "onnx"]


class Lowering(NamedTuple):
    node: Callable[..., Any]
    body: Callable[..., Any]  # takes the node's own arguments
    back_ends: tuple[BackEnd, ...] = ("torch", "onnx")
    suits: Callable[[Node], bool] = lambda node: True


# A kernel for some sites goes above the ATen body, which takes the others and is its reference.
LOWERINGS = (
    Lowering(BUDGETED_ATTENTION, attend),
    Lowering(TRACK_IMPORTANCE, tally_votes),
    Lowering(write_slots, SCATTER_SLOTS, ("onnx",)),  # one ScatterND, from input to output
)


def lower_nodes(gm: fx.GraphModule, back_end: BackEnd) -> fx.GraphModule:
    for lowering in LOWERINGS:
        if back_end in lowering.back_ends:
            for node in filter(lowering.suits, graphs.find(gm, lowering.node)):
                graphs.substitute(node, lowering.body, *node.args, **node.kwargs)
    return graphs.finish(gm)
