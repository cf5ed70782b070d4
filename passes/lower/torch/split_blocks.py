"""Cut a step graph into blocks, so that the layers of a model are compiled once and not each.

    embed; qkv; attend; mlp; qkv; attend; mlp; qkv; attend; mlp; head
    ->  blocks[0](...); blocks[1](...); blocks[1](...); blocks[2](...)

A cut falls after the work on each *group*: the heads of a layer that have the same number of cache
slots. Another falls before it if a layer has several groups, so that those of one size share their
code, and on a GPU, where a replayed step pays nothing for a call. Weights become arguments, so two
blocks are the same if their code and their fixed sizes are.

Recurrent layers' loops stay outside the blocks. So does the joining of groups' heads, which differs
from layer to layer if heads have budgets of their own. The blocks are listed in
``facts(gm).blocks``. The graph's first input is a list with a function for each, compiled or not.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.layout import Group, Layout
from ...ir import facts, origin, steps
from ...ir.meta import Block, Shape, set_facts
from ...ir.nodes import op


class Traced(NamedTuple):
    tensors: dict[Node, tuple[Shape, torch.dtype]]
    sizes: set[Node]  # the nodes that are Python numbers


class Run(NamedTuple):
    """Consecutive nodes that become one call of a block."""

    nodes: list[Node]
    key: object  # equal for runs that can share a block; None if the run stays outside the blocks
    inputs: list[Node]
    outputs: set[int]  # the numbers of the nodes that are read after the run


def trace_shapes(gm: fx.GraphModule, examples: Sequence[Sequence[Tensor]]) -> Traced:
    """Run the graph on inputs of different sizes, to see which of its sizes are fixed."""
    traced = Traced({}, set())

    class Recorder(fx.Interpreter):
        def run_node(self, node: Node) -> Any:
            value = super().run_node(node)
            if isinstance(value, Tensor):
                earlier = traced.tensors[node][0] if node in traced.tensors else value.shape
                pairs = zip(earlier, value.shape, strict=True)
                traced.tensors[node] = tuple(a if a == b else None for a, b in pairs), value.dtype
            elif isinstance(value, int | float):
                traced.sizes.add(node)
            return value

    for inputs in examples:
        Recorder(gm).run(*inputs)
    return traced


def split_blocks(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    """Return a graph that calls the distinct blocks of this one, which its facts list."""
    # Two examples that differ in every size that can vary.
    examples = [steps.example_step(layout, facts(gm).device, n, n, n + 2) for n in (2, 3)]
    traced = trace_shapes(gm, [[*x, *steps.example_extras(gm, layout, x[0])] for x in examples])
    graph = fx.Graph()
    outer = dict[Node, Node]()
    blocks = dict[object, Block]()
    functions = graph.placeholder("blocks")

    def outside(node: Node) -> Node:
        if node not in outer:
            outer[node] = graph.node_copy(node, outside)
        return outer[node]

    for node in gm.graph.find_nodes(op="placeholder"):
        outside(node)
    has_whole_layers = len(layout.groups) == len(layout.stores)
    runs = _runs(gm, traced, cuts_before=facts(gm).device.type != "cpu" or not has_whole_layers)
    # Runs that differ only in which values are read later share a block, which returns them all.
    wanted = defaultdict[object, set[int]](set)
    for run in runs:
        wanted[run.key] |= run.outputs
    for run in runs:
        if run.key is None:
            for node in run.nodes:
                outside(node)
            continue
        outputs = [run.nodes[number] for number in sorted(wanted[run.key])]
        if run.key not in blocks:
            block, _ = _extract(run.nodes, outputs, traced.sizes)
            shapes = tuple(traced.tensors[n][0] for n in run.inputs)
            blocks[run.key] = Block(block, shapes, _stored(run.inputs))
        function = graph.call_function(operator.getitem, (functions, list(blocks).index(run.key)))
        results = graph.call_function(operator.call, (function, *map(outside, run.inputs)))
        for i, node in enumerate(outputs):
            outer[node] = graph.call_function(operator.getitem, (results, i))
    outside(gm.graph.output_node())
    split = fx.GraphModule(gm, graph)
    set_facts(split, replace(facts(gm), blocks=tuple(blocks.values())))
    return split


def _runs(gm: fx.GraphModule, traced: Traced, cuts_before: bool) -> list[Run]:
    calls = (n for n in gm.graph.nodes if n.op in ("call_function", "call_module"))
    work = [n for n in calls if n not in traced.sizes]
    runs = []
    for label, nodes in _pieces(work, cuts_before):
        if label == "uncompiled":
            runs.append(Run(nodes, key=None, inputs=[], outputs=set()))
            continue
        block, inputs = _extract(nodes, [], traced.sizes)
        key = block.code, _stored(inputs), *(traced.tensors[n] for n in inputs)
        outputs = {i for i, node in enumerate(nodes) if not set(node.users) <= set(nodes)}
        runs.append(Run(nodes, key, inputs, outputs))
    return runs


def _pieces(work: list[Node], cuts_before: bool) -> list[tuple[object, list[Node]]]:
    """Cut the nodes where their label changes, but before a group only with ``cuts_before``."""
    pieces: list[tuple[object, list[Node]]] = []
    for label, members in itertools.groupby(work, _label):
        joins = not cuts_before and isinstance(label, Group) and pieces and pieces[-1][0] is None
        earlier = pieces.pop()[1] if joins else []
        pieces.append((label, [*earlier, *members]))
    return pieces


def _stored(inputs: list[Node]) -> tuple[int, ...]:
    return tuple(i for i, node in enumerate(inputs) if node.op == "get_attr")


def _label(node: Node) -> object:
    """Return a label that consecutive nodes of one block share: their group, or "uncompiled"."""
    scan = op(node.args[0] if op(node) == "getitem" else node) == "call_module"
    return "uncompiled" if scan or origin(node).joins_groups else origin(node).group


def _extract(
    nodes: list[Node], outputs: list[Node], sizes: set[Node]
) -> tuple[fx.GraphModule, list[Node]]:
    """Copy ``nodes`` into a graph that returns ``outputs``. Also return its inputs' outer nodes."""
    graph = fx.Graph()
    inner = dict[Node, Node]()
    inputs = list[Node]()

    def inside(node: Node) -> Node:
        if node not in inner and node in sizes:  # recomputed, or it would be taken for a constant
            inner[node] = copy(node)
        elif node not in inner:
            with graph.inserting_after(inner[inputs[-1]]) if inputs else graph.inserting_before():
                inner[node] = graph.placeholder(f"input_{len(inputs)}")
            inputs.append(node)
        return inner[node]

    def copy(node: Node) -> Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), inside)
        return graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]

    for node in nodes:
        inner[node] = copy(node)
    graph.output(tuple(inner[n] for n in outputs))
    return fx.GraphModule({}, graph), inputs
