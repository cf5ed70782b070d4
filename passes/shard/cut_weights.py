"""Keep of each weight only the part that this rank's graph reads.

    linear(x, W[0:32])     ->     linear(x, W_part)

The parts are copies, so the whole weight can be freed. If the weights are still in a checkpoint,
the graph holds stand-ins, and a ``Reader`` loads only those parts.
"""

from collections.abc import Callable

from torch import Tensor, fx

from ..ir import before, graphs
from ..ir.nodes import op, source

Cut = Callable[[Tensor], Tensor]
Reader = Callable[[Tensor, Cut | None], Tensor]  # gives a weight, or a copy of a part of it


def read_from_memory(weight: Tensor, cut: Cut | None) -> Tensor:
    """The ``Reader`` for weights that are loaded already."""
    return weight if cut is None else cut(weight.detach()).clone()


def cut_weights(gm: fx.GraphModule, read: Reader = read_from_memory) -> fx.GraphModule:
    for node in list(gm.graph.nodes):
        picks = op(node) in ("slice", "index_select") and op(source(node)) == "get_attr"
        if picks and all(op(x) == "get_attr" for x in node.all_input_nodes):
            weight, *how = fx.map_arg(node.args, lambda x: graphs.attribute(gm, x))
            with before(gm, node) as emit:
                name = f"{str(source(node).target).replace('.', '_')}_part"
                part = read(weight, _cut(node, how)).contiguous()
                node.replace_all_uses_with(emit.constant(name, part))
    gm = graphs.clone(graphs.finish(gm))  # the copy holds only the weights that are still in use
    # The weights that are used whole may be stand-ins too.
    for node in gm.graph.find_nodes(op="get_attr"):
        owner, _, name = str(node.target).rpartition(".")
        weight = graphs.attribute(gm, node)
        if (loaded := read(weight, None)) is not weight:
            delattr(gm.get_submodule(owner), name)
            gm.get_submodule(owner).register_buffer(name, loaded)
    return gm


def _cut(node: fx.Node, how: list[object]) -> Cut:
    """Return the function that does to a weight what ``node`` does, with the arguments ``how``."""

    def cut(whole: Tensor) -> Tensor:
        arguments = (x.to(whole.device) if isinstance(x, Tensor) else x for x in how)
        return node.target(whole, *arguments)  # type: ignore[operator]

    return cut
