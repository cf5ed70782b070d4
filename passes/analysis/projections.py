"""Projections, which are the matmuls of each token's vector with a weight.

After the pass ``unify_projections`` they have two forms:

    linear(x, W, bias)                W is [outputs, inputs], or t(W) of one stored the other way
    expert_linear(x, W, experts)      W is [experts, inputs, outputs]
"""

import re
from dataclasses import dataclass

from torch import Tensor, fx
from torch.fx import Node

from ..ir import facts, graphs, steps
from ..ir.nodes import arguments, is_tensor, op, sizes, source, time_dims

_MATMULS = "linear", "expert_linear", "matmul", "attention", "attend", "budgeted_attention"


@dataclass(frozen=True)
class Projection:
    """A matmul of each token's vector with a weight."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    inputs: int  # the number of the weight's dimension that meets x
    outputs: int  # the number of the weight's dimension that becomes the result's last

    @property
    def transposed(self) -> bool:
        return op(self.weight) == "t"

    @property
    def matrix(self) -> Tensor | None:
        """A view [outputs, inputs] of the weight, if that is stored and not computed."""
        stored = source(self.weight) if self.transposed else self.weight
        if op(stored) != "get_attr" or op(self.node) != "linear":
            return None
        weight = graphs.attribute(graphs.owner(stored), stored).detach()
        return weight.T if self.transposed else weight

    @property
    def owns_weight(self) -> bool:
        """Whether no other node reads the weight, so that a repacked copy can replace it."""
        chain = [self.weight, source(self.weight)] if self.transposed else [self.weight]
        return all(len(node.users) == 1 for node in chain)


def as_projection(node: Node) -> Projection | None:
    """Return a node as a projection, or None if it is not one."""
    if op(node) == "expert_linear":
        return Projection(node, source(node), source(node, 1), None, inputs=1, outputs=2)
    if op(node) != "linear":
        return None
    x, weight, bias = arguments(node).values()
    if not weighs_tokens(x, weight):
        return None
    return Projection(node, x, weight, bias, inputs=1, outputs=0)


def weighs_tokens(x: Node, weight: Node) -> bool:
    """Return whether ``x`` has a vector for each token and the weight is one matrix for all.

    An operand without a known shape passes. Only later passes make such nodes, and they make them
    from operands that have passed this test.
    """
    if is_tensor(x) and (not time_dims(x) or sizes(x)[-1].per_token):
        return False
    return not is_tensor(weight) or (len(sizes(weight)) == 2 and not time_dims(weight))


def find_projections(gm: fx.GraphModule) -> list[Projection]:
    """Return the projection of each node that is one, in the graph's order."""
    found = (as_projection(node) for node in gm.graph.nodes)
    return [projection for projection in found if projection is not None]


def has_experts(gm: fx.GraphModule) -> bool:
    """Return whether a graph has experts, whose matmuls have sizes that depend on the data."""
    names = "expert_linear", "rounded_expert_linear", "experts_by_kernel"
    return any(op(node) in names for node in gm.graph.nodes)


def is_router(p: Projection) -> bool:
    """Return whether a projection's result is ranked, to choose among experts."""
    return any(op(node) in ("topk", "sort", "argsort", "argmax") for node in _up_to_next(p))


def is_angle(p: Projection) -> bool:
    """Return whether a projection's result goes into a sine or a rotation, as RoPE's angles do."""
    return any(op(node) in ("sin", "cos", "polar") for node in _up_to_next(p))


def is_head(p: Projection) -> bool:
    """Return whether a projection's result becomes the logits of a step graph."""
    return steps.results(graphs.owner(p.node))[0] in _up_to_next(p)


def _up_to_next(p: Projection) -> set[Node]:
    """Return the nodes that are computed from a projection's result, up to the next matmul."""

    def onward(node: Node) -> list[Node]:
        return [n for n in node.users if n.op == "call_function" and op(n) not in _MATMULS]

    return graphs.reachable([p.node], onward)


def whole_projections(gm: fx.GraphModule) -> list[str]:
    """Return the modules whose projections were not sharded, with layer numbers as ``*``."""
    split = sharding.split_modules if (sharding := facts(gm).sharding) else ()
    paths = (graphs.module_path(projection.node) for projection in find_projections(gm))
    return list(dict.fromkeys(re.sub(r"\.\d+\b", ".*", p) for p in paths if p not in split))
