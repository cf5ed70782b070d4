"""Give each recurrent layer of a hybrid model its state, beside the attention cache.

    recurrence(x, cell=0)     ->     a = in_proj(x)
                                     b, state = scan(real, [a], [state])
                                     out_proj(b)

A cell is the layer's graph for one token of each row: ``(x [B, 1, W], *state) -> (y, *state)``.
Only what must wait for the previous token stays in the loop. The projections before and after it,
which hold the weights, run once on all of the step's tokens as if each were a row.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from sh_compile.ops.recurrence import RECURRENCE, Scan

from . import graphs, steps
from .graphs import TOKENS, Emitter, aten, dtype, is_size, op, sizes, source, time_dims


def carry_recurrences(gm: fx.GraphModule, cells: Sequence[fx.GraphModule]) -> fx.GraphModule:
    for number, node in enumerate(graphs.find(gm, RECURRENCE)):
        real, _ = steps.real_and_positions(gm)
        with graphs.before(gm, node) as emit:
            cell = cells[node.args[1]]  # type: ignore[index]
            node.replace_all_uses_with(_inline(emit, node, cell, f"scan_{number}", real))
    return graphs.finish(gm)


def _inline(emit: Emitter, node: Node, cell: fx.GraphModule, name: str, real: Node) -> Node:
    gm = emit.gm
    x, *state = cell.graph.find_nodes(op="placeholder")
    returned: Any = cell.graph.output_node().args[0]
    y, *updates = returned
    early, late = _outside_the_loop(cell, x, state, updates)
    per_row = graphs.descendants(cell, [x, *state], sizes=True)
    inputs = [n for n in sorted(early) if not set(n.users) <= early]
    outputs = [
        n
        for n in sorted(per_row - early - late)
        if not is_size(n) and (n is y or not late.isdisjoint(n.users))
    ]

    outer = {x: emit.reshape(source(node), [TOKENS, 1, sizes(source(node))[2]])}

    def copy(n: Node) -> Node:
        if n not in outer and n.op == "get_attr":
            setattr(gm, path := f"{name}_{n.name}", graphs.attribute(cell, n))
            outer[n] = gm.graph.get_attr(path)
        elif n not in outer:
            size = is_size(n) and emit.size(graphs.measure(n.meta["val"]))
            outer[n] = size or gm.graph.node_copy(n, copy)  # type: ignore[assignment]
        return outer[n]

    carried = [
        steps.carry(gm, "state", tuple(s.fixed for s in sizes(n)[1:]), dtype(n)) for n in state
    ]
    gm.add_submodule(name, Scan(_extract(cell, [*inputs, *state], [*outputs, *updates])))
    scan = gm.graph.call_module(name, (real, [copy(n) for n in inputs], carried))
    results = [emit(operator.getitem, scan, i) for i in range(len(outputs) + len(carried))]
    for old, new in zip(carried, results[len(outputs) :], strict=True):
        steps.update(gm, old, new)
    outer |= dict(zip(outputs, results, strict=False))
    shape = [emit.size(size) for size in sizes(node)]
    return emit.shaped(node.meta["val"], aten.reshape.default, copy(y), shape)


def _outside_the_loop(
    cell: fx.GraphModule, x: Node, state: list[Node], updates: list[Node]
) -> tuple[set[Node], set[Node]]:
    """The nodes up to the projections of the input, and those from the last projections on."""
    stateful, needed = graphs.descendants(cell, state), set(graphs.ancestors(updates))
    from_input = graphs.descendants(cell, [x])
    linears = [n for n in cell.graph.nodes if op(n) == "linear"]
    early = {x, *graphs.ancestors(n for n in linears if n not in stateful)} & from_input - stateful
    late = graphs.descendants(cell, [n for n in linears if n in stateful and n not in needed])
    late.discard(cell.graph.output_node())

    def by_row(nodes: list[Node]) -> bool:
        return all(time_dims(n) == [0] and sizes(n)[0] == TOKENS for n in nodes)

    if not by_row([n for n in early if not set(n.users) <= early]):
        early = {x}
    feeding = [n for user in late for n in user.all_input_nodes if n in from_input | stateful]
    if not by_row([n for n in feeding if n not in late | early]) or set(feeding) & set(state):
        late = set()
    return early, late


def _extract(cell: fx.GraphModule, inputs: list[Node], outputs: list[Node]) -> fx.GraphModule:
    graph = fx.Graph()
    new = {n: graph.placeholder(n.name) for n in inputs}
    for rows in graphs.find(cell, aten.sym_size.int):
        new[rows] = graph.call_function(aten.sym_size.int, (new[inputs[-1]], 0))

    def copy(n: Node) -> Node:
        if n not in new:
            new[n] = graph.node_copy(n, copy)
        return new[n]

    graph.output([copy(n) for n in outputs])
    return fx.GraphModule(cell, graph)
