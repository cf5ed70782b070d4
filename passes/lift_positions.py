"""Turn the graph of one whole sequence into that of one step over a batch.

    forward(tokens [1, T])                 forward(tokens [B, T], seen [B], count [B], ...)
    arange(T)                       ->     positions, which start at each row's `seen`
    table[:T]                              table[positions]
    cumsum(x)                              running_sum(x, carried total)

The rows' tokens are packed into one sequence of B * T. The model's own position arithmetic stays in
the graph, and every operation that ``verify_locality`` has passed works on it unchanged.
"""

from __future__ import annotations

import math
import operator

import torch
from torch import fx
from torch.fx import Node

from sh_compile.ops import slots

from . import graphs, steps
from .graphs import TOKENS, Emitter, arguments, aten, dtype, op, sizes, source, time_dims
from .match_attention import time_first
from .verify_locality import counts_positions, sums_over_time


def lift_positions(gm: fx.GraphModule) -> fx.GraphModule:
    tokens = graphs.placeholder(gm, "tokens")
    body = [n for n in gm.graph.nodes if n.op != "placeholder"]
    seen, count = graphs.add_input(gm, "seen"), graphs.add_input(gm, "count")
    steps.begin(gm)
    with graphs.before(gm, body[0]) as emit:
        packed = emit.shaped(tokens.meta["val"], aten.reshape.default, tokens, [1, -1])
        tokens.replace_all_uses_with(packed, lambda user: user is not packed)
        real = emit(slots.real_tokens, tokens, count)
        by_row = emit(slots.token_positions, real, seen)
        positions = emit.shaped(tokens.meta["val"][0], aten.reshape.default, by_row, [-1])

    for node in body:
        with graphs.before(gm, node) as emit:
            if counts_positions(node):
                node.replace_all_uses_with(_at_positions(emit, node, positions))
            elif sums_over_time(node):
                node.replace_all_uses_with(_running_sum(emit, node, real))
    return graphs.finish(gm)


def _at_positions(emit: Emitter, node: Node, positions: Node) -> Node:
    named = arguments(node)
    if (step := named.get("step", 1)) != 1:
        positions = emit(aten.mul.Tensor, positions, step)
    if start := named.get("start"):
        positions = emit(aten.add.Tensor, positions, start)
    if op(node) == "arange":
        if dtype(node) == dtype(positions):
            return positions
        return emit(aten._to_copy.default, positions, dtype=dtype(node))
    return emit(aten.index_select.default, source(node), named["dim"], positions)


def _running_sum(emit: Emitter, node: Node, real: Node) -> Node:
    (time,), shape = time_dims(node), sizes(node)
    others = [d for d in range(len(shape)) if d != time]
    width = math.prod(shape[d].fixed for d in others)
    exact = (
        torch.promote_types(dtype(node), torch.float32)
        if dtype(node).is_floating_point
        else torch.int64
    )
    total = steps.carry(emit.gm, "sum", (width,), exact)
    step = emit(slots.running_sum, time_first(emit, source(node), (width,)), total, real)
    steps.update(emit.gm, total, emit(operator.getitem, step, 1))
    sums = emit(aten._to_copy.default, emit(operator.getitem, step, 0), dtype=dtype(node))
    sums = emit(aten.reshape.default, sums, [emit.size(TOKENS), *(shape[d].fixed for d in others)])
    sums = emit.permute(sums, [[time, *others].index(d) for d in range(len(shape))])
    sums.meta["val"] = node.meta["val"]
    return sums
