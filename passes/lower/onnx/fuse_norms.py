"""Recognise RMS normalisation, which a back end without a compiler can then run as one kernel.

weight * (x * rsqrt(mean(x ** 2, -1) + eps))     ->     rms_norm(x, weight, eps)
"""

import torch
from torch import fx
from torch.fx import Node

from ...ir import before, graphs
from ...ir.nodes import arguments, aten, dtype, is_tensor, op, sizes, source


def fuse_norms(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, aten.mul.Tensor):
        for x, factor in (node.args[:2], node.args[1::-1]):  # the operands in either order
            if is_tensor(x) and isinstance(x, Node) and (eps := _epsilon(factor, x)) is not None:
                last, weight = _with_weight(node)
                with before(gm, last) as emit:
                    width = [sizes(x)[-1].fixed]
                    val = last.meta["val"]
                    norm = emit.shaped(val, aten.rms_norm.default, x, width, weight, eps)
                    last.replace_all_uses_with(norm)
    return graphs.finish(gm)


def _epsilon(factor: object, x: Node) -> float | None:
    """Return ``eps`` if ``factor`` is ``rsqrt(mean(x ** 2, -1) + eps)`` in float32."""
    if not isinstance(factor, Node) or dtype(x) != torch.float32:
        return None
    if op(factor) != "rsqrt" and (op(factor), factor.args[1:]) != ("pow", (-0.5,)):
        return None
    total = source(factor)
    if op(total) != "add" or op(total.args[0]) != "mean":
        return None
    named = arguments(source(total))
    eps = total.args[1]
    squares = named["self"]
    ways_to_square = (("pow", (x, 2)), ("square", (x,)), ("mul", (x, x)))
    over_last_dim = named.get("dim") in ([-1], [len(sizes(x)) - 1]) and named["keepdim"]
    is_norm = over_last_dim and (op(squares), squares.args) in ways_to_square
    return eps if is_norm and isinstance(eps, float) else None


def _with_weight(norm: Node) -> tuple[Node, Node | None]:
    """Find the node that scales the norm by a weight for each channel, and that weight, if any."""
    user = next(iter(norm.users), None)
    if len(norm.users) == 1 and user is not None and op(user) == "mul":
        for weight in user.all_input_nodes:
            per_channel = is_tensor(weight) and sizes(weight) == sizes(norm)[-1:]
            if per_channel and dtype(weight) == dtype(norm):
                return user, weight
    return norm, None
