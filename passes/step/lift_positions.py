"""Turn the graph of one whole sequence into that of a step: a few new tokens of each row.

    forward(tokens [1, T])                 forward(tokens [B, T], start [B], count [B], ...)
    arange(T)                       ->     positions, from each row's `start` on
    table[:T]                              table[positions]
    cumsum(x)                              running_sum(x, carried total)
    previous(x)                            carry_previous(x, carried last)

The rows' tokens are packed into one sequence of B * T. The model's own arithmetic on positions
stays in the graph. Every other operation works on the packed sequence unchanged, because
``verify_locality`` has shown that it treats each token alone. *Carried* tensors are new state,
which each step takes and returns. ``real`` [B, T] marks the tokens that are no padding.
"""

import math
import operator

import torch
from torch import fx
from torch.fx import Node

from sh_compile.ops import slots
from sh_compile.ops.attention import precise
from sh_compile.ops.shifts import carry_previous, previous
from ..analysis.positions import counts_positions, sums_over_time
from ..ir import Emitter, before, graphs, steps
from ..ir.nodes import TOKENS, arguments, aten, dtype, op, sizes, source, time_dims


def lift_positions(gm: fx.GraphModule) -> fx.GraphModule:
    body = [n for n in gm.graph.nodes if n.op != "placeholder"]
    steps.begin(gm)
    tokens = steps.inputs(gm).tokens
    with before(gm, body[0]) as emit:
        packed = emit.shaped(tokens.meta["val"], aten.reshape.default, tokens, [1, -1])
        tokens.replace_all_uses_with(packed, lambda user: user is not packed)
        real, by_row = steps.real_and_positions(gm)
        positions = emit.shaped(tokens.meta["val"][0], aten.reshape.default, by_row, [-1])

    for node in body:
        with before(gm, node) as emit:
            if counts_positions(node):
                node.replace_all_uses_with(_at_positions(emit, node, positions))
            elif sums_over_time(node):
                node.replace_all_uses_with(_running_sum(emit, node, real))
            elif node.target is previous:
                node.replace_all_uses_with(_carry_previous(emit, node, real))
    return graphs.finish(gm)


def _at_positions(emit: Emitter, node: Node, positions: Node) -> Node:
    """Return the entries of an ``arange`` or a table's slice at the step's positions."""
    named = arguments(node)
    if op(node) == "arange" and dtype(node) == torch.float64:
        positions = emit.cast(positions, torch.float64)  # or a fraction would make them float32
    if (step := named.get("step", 1)) != 1:
        positions = emit(aten.mul.Tensor, positions, step)
    if start := named.get("start"):
        positions = emit(aten.add.Tensor, positions, start)
    if op(node) == "arange":
        return emit.cast(positions, dtype(node))
    return emit(aten.index_select.default, source(node), named["dim"], positions)


def _carry_previous(emit: Emitter, node: Node, real: Node) -> Node:
    last = steps.carry(emit.gm, "last", (sizes(node)[1].fixed,), dtype(node))
    step = emit(carry_previous, source(node), last, real)
    steps.update(emit.gm, last, emit(operator.getitem, step, 1))
    return emit.shaped(node.meta["val"], operator.getitem, step, 0)


def _running_sum(emit: Emitter, node: Node, real: Node) -> Node:
    """Return a ``cumsum`` along the tokens that goes on from the total of earlier steps."""
    (time,) = time_dims(node)
    shape = sizes(node)
    others = [d for d in range(len(shape)) if d != time]
    width = math.prod(shape[d].fixed for d in others)
    exact = precise(dtype(node)) if dtype(node).is_floating_point else torch.int64
    total = steps.carry(emit.gm, "sum", (width,), exact)
    step = emit(slots.running_sum, emit.time_first(source(node), (width,)), total, real)
    steps.update(emit.gm, total, emit(operator.getitem, step, 1))
    sums = emit.cast(emit(operator.getitem, step, 0), dtype(node))
    sums = emit(aten.reshape.default, sums, [emit.size(TOKENS), *(shape[d].fixed for d in others)])
    sums = emit.permute(sums, [[time, *others].index(d) for d in range(len(shape))])
    sums.meta["val"] = node.meta["val"]
    return sums
