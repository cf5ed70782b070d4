"""The weights of a step graph that can be quantized: its layers' matmuls, and the token embeddings.

A matmul with a constant is no *layer* in three cases:

- its input does not come from the tokens, as when positions meet RoPE's frequencies;
- its result is an angle, whose error grows with the position;
- it is a router, where a small error chooses another expert.
"""

from torch import Tensor, fx, nn
from torch.fx import Node

from sh_compile.ops import slots
from ..ir import facts, graphs, steps
from ..ir.nodes import aten, is_size, is_tensor, op, source
from .projections import Projection, find_projections, is_angle, is_router


def find_layers(gm: fx.GraphModule) -> list[Projection]:
    """Return the layers in the graph's order. The LM head is one of them."""
    from_tokens = _from_token_values(gm)
    matmuls = (p for p in find_projections(gm) if p.x in from_tokens and _is_constant(p.weight))
    return [p for p in matmuls if not is_router(p) and not is_angle(p)]


def find_token_lookups(gm: fx.GraphModule) -> list[Node]:
    """Return the lookups in a table of token embeddings, and not those in one of positions."""
    by_position = graphs.descendants(gm, graphs.find(gm, slots.token_positions))
    lookups = []
    for node in graphs.find(gm, aten.embedding.default):
        if node not in by_position and _is_constant(source(node)):
            table = value_of(source(node))
            if len(table) >= facts(gm).vocab_size and table.is_floating_point():
                lookups.append(node)
    return lookups


def matrix_of(layer: Projection) -> Tensor:
    """Compute a layer's weight, as [outputs, inputs] or [experts, outputs, inputs]."""
    weight = value_of(layer.weight)
    return weight.mT if op(layer.node) == "expert_linear" else weight


def count_weights(layer: Projection) -> int:
    """Return the size of a layer's weight, which is computed only if its shape is not known."""
    return (layer.weight.meta["val"] if is_tensor(layer.weight) else matrix_of(layer)).numel()


def value_of(node: Node) -> Tensor:
    """Compute a constant, or raise if it reads a tensor subclass."""
    gm = graphs.owner(node)
    for weight in (n for n in graphs.ancestors([node]) if n.op == "get_attr"):
        kind = type(graphs.attribute(gm, weight))
        if kind not in (Tensor, nn.Parameter):
            raise ValueError(
                f"weight_bits needs plain weights, but {weight.target} is a {kind.__name__}"
            )
    return graphs.compute(gm, node).detach()


def _from_token_values(gm: fx.GraphModule) -> set[Node]:
    """Return the nodes that depend on which tokens a step has, and not just on how many."""

    def readers(node: Node) -> list[Node]:
        return [n for n in node.users if not is_size(n) and n.target is not slots.real_tokens]

    return graphs.reachable([steps.inputs(gm).tokens], readers)


def _is_constant(node: Node) -> bool:
    return all(n.op != "placeholder" for n in graphs.ancestors([node]))
