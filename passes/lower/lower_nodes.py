"""Replace each of our own nodes by the implementation that ``LOWERINGS`` has for the back end.

budgeted_attention(...)     ->     attend(...)
track_importance(...)              tally_votes(...)
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import fx

from sh_compile import kernels
from sh_compile.ops import quantize, quantized_weights
from sh_compile.ops.attention import BUDGETED_ATTENTION, attend, attend_piecewise
from sh_compile.ops.experts import EXPERT_LINEAR
from sh_compile.ops.importance import TRACK_IMPORTANCE, tally_votes
from sh_compile.ops.slots import SCATTER_SLOTS, write_slots
from ..ir import graphs

# "kernels" is our C++ for a CPU, "triton" our kernels for a GPU, and "cuda" plain ATen for a GPU.
# "torch" lowers the nodes that those three have left.
BackEnd = Literal["kernels", "triton", "cuda", "torch", "onnx"]


class Lowering(NamedTuple):
    node: Callable[..., Any]
    body: Callable[..., Any]  # takes the node's own arguments
    back_ends: tuple[BackEnd, ...] = ("torch", "onnx")


LOWERINGS = (
    Lowering(quantize.rotate, kernels.rotate_by_kernel, ("kernels",)),
    Lowering(quantize.encode_together, kernels.encode_by_kernel, ("kernels",)),
    Lowering(quantized_weights.QUANTIZED_LINEAR, kernels.linear_by_kernel, ("kernels",)),
    Lowering(quantized_weights.QUANTIZED_EXPERT_LINEAR, kernels.EXPERTS_BY_KERNEL, ("kernels",)),
    Lowering(quantized_weights.QUANTIZED_LINEAR, kernels.TRITON_LINEAR, ("triton",)),
    Lowering(quantized_weights.QUANTIZED_EXPERT_LINEAR, kernels.TRITON_EXPERT_LINEAR, ("triton",)),
    Lowering(EXPERT_LINEAR, kernels.TRITON_FLOAT_EXPERTS, ("triton",)),
    Lowering(BUDGETED_ATTENTION, attend_piecewise, ("cuda",)),
    Lowering(
        quantized_weights.QUANTIZED_EMBEDDING, quantized_weights.quantized_embedding, ("torch",)
    ),
    Lowering(BUDGETED_ATTENTION, attend),
    Lowering(TRACK_IMPORTANCE, tally_votes),
    Lowering(write_slots, SCATTER_SLOTS, ("onnx",)),  # one ScatterND, from input to output
)


def lower_nodes(gm: fx.GraphModule, back_end: BackEnd) -> fx.GraphModule:
    for lowering in LOWERINGS:
        if back_end in lowering.back_ends:
            for node in graphs.find(gm, lowering.node):
                graphs.substitute(node, lowering.body, *node.args, **node.kwargs)
    return graphs.finish(gm)
