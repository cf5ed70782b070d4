"""Give each recurrent layer of a hybrid model, such as Mamba, its state beside the KV cache.

    recurrence(x, cell=0)     ->     a = in_proj(x)
                                     b, state = scan(real, [a], [state])
                                     out_proj(b)

The frontend has left a ``recurrence`` node in each such layer's place, and captured the layer's
*cell*: its graph for one token of each row, ``(x [B, 1, W], *state) -> (y, *state)``. ``scan``
loops over a step's tokens, and skips those that ``real`` marks as padding.

Only the work that must wait for the previous token stays in the loop. The matmuls with weights
before and after it run once on all of the step's tokens, as if each token were a row.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx
from torch.fx import Node

from sh_compile.ops.recurrence import RECURRENCE, Scan
from ..analysis.projections import find_projections
from ..ir import Emitter, before, graphs, steps
from ..ir.nodes import TOKENS, arguments, aten, dtype, is_size, measure, sizes, source, time_dims


@dataclass(frozen=True)
class Loop:
    """The part of a cell that runs token by token."""

    inputs: list[Node]  # the results of the earlier work that the loop reads
    state: list[Node]
    outputs: list[Node]  # the loop's results that the later work reads
    new_state: list[Node]


def scan_recurrent_layers(gm: fx.GraphModule, cells: Sequence[fx.GraphModule]) -> fx.GraphModule:
    for number, node in enumerate(graphs.find(gm, RECURRENCE)):
        real, _ = steps.real_and_positions(gm)
        with before(gm, node) as emit:
            cell = cells[arguments(node)["cell"]]
            node.replace_all_uses_with(_inline(emit, node, cell, name=f"scan_{number}", real=real))
    return graphs.finish(gm)


def _inline(emit: Emitter, node: Node, cell: fx.GraphModule, *, name: str, real: Node) -> Node:
    """Copy the work around a cell's loop into the graph, and call the loop between."""
    gm = emit.gm
    x, *state = cell.graph.find_nodes(op="placeholder")
    returned: Any = cell.graph.output_node().args[0]
    y, *new_state = returned
    loop = _find_loop(cell, x=x, state=state, y=y, new_state=new_state)
    copies: dict[Node, Any] = {x: emit.reshape(source(node), [TOKENS, 1, sizes(source(node))[2]])}

    def copy(n: Node) -> Node:
        if n in copies:
            return copies[n]
        if n.op == "get_attr":
            setattr(gm, path := f"{name}_{n.name}", graphs.attribute(cell, n))
            copies[n] = gm.graph.get_attr(path)
        elif is_size(n):  # the cell's rows are the step's tokens
            copies[n] = emit.size(measure(n.meta["val"]))
        else:
            copies[n] = gm.graph.node_copy(n, copy)
        return copies[n]

    shapes = {n: tuple(size.fixed for size in sizes(n)[1:]) for n in state}
    carried = [steps.carry(gm, "state", shape, dtype(n)) for n, shape in shapes.items()]
    gm.add_submodule(name, Scan(_as_graph(cell, loop)))
    scan = gm.graph.call_module(name, (real, [copy(n) for n in loop.inputs], carried))
    for number, output in enumerate(loop.outputs):
        copies[output] = emit(operator.getitem, scan, number)
    for number, old in enumerate(carried, len(loop.outputs)):
        steps.update(gm, old, emit(operator.getitem, scan, number))
    shape = [emit.size(size) for size in sizes(node)]
    return emit.shaped(node.meta["val"], aten.reshape.default, copy(y), shape)


def _find_loop(
    cell: fx.GraphModule, *, x: Node, state: list[Node], y: Node, new_state: list[Node]
) -> Loop:
    """Split a cell into the work before the loop, the loop, and the work after it."""
    from_input = graphs.descendants(cell, [x])
    from_state = graphs.descendants(cell, state)
    projections = {projection.node for projection in find_projections(cell)}

    # Before the loop: the projections that do not depend on the state, and all that they need.
    early = {x, *graphs.ancestors(projections - from_state)} & from_input
    if not all(map(_is_by_row, _read_outside(early))):
        early = {x}

    # After the loop: the projections that depend on the state but do not feed the new state, and
    # all that follows them.
    last = (projections & from_state) - set(graphs.ancestors(new_state))
    late = graphs.descendants(cell, last) - {cell.graph.output_node()}
    read_late = {n for user in late for n in user.all_input_nodes} & (from_input | from_state)
    if not all(map(_is_by_row, read_late - late - early)) or read_late & set(state):
        late = set()

    inside = graphs.descendants(cell, [x, *state], sizes=True) - early - late
    outputs = [n for n in sorted(inside) if not is_size(n) and (n is y or late & set(n.users))]
    return Loop(_read_outside(early), state, outputs, new_state)


def _read_outside(nodes: set[Node]) -> list[Node]:
    """Return those of the nodes that some other node reads."""
    return [n for n in sorted(nodes) if not set(n.users) <= nodes]


def _is_by_row(node: Node) -> bool:
    """Return whether a tensor can cross the edge of the loop, where tokens become rows."""
    return time_dims(node) == [0] and sizes(node)[0] == TOKENS


def _as_graph(cell: fx.GraphModule, loop: Loop) -> fx.GraphModule:
    """Return the loop's body: ``(*inputs, *state) -> (*outputs, *new_state)``."""
    graph = fx.Graph()
    copies = {n: graph.placeholder(n.name) for n in (*loop.inputs, *loop.state)}
    for rows in graphs.find(cell, aten.sym_size.int):
        copies[rows] = graph.call_function(aten.sym_size.int, (copies[loop.state[-1]], 0))

    def copy(n: Node) -> Node:
        if n not in copies:
            copies[n] = graph.node_copy(n, copy)
        return copies[n]

    graph.output([copy(n) for n in (*loop.outputs, *loop.new_state)])
    return fx.GraphModule(cell, graph)
