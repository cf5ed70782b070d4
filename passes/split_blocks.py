"""Cut a step graph into blocks, so that the layers of a model are compiled once and not each.

    embed; qkv; attend; mlp; qkv; attend; mlp; head
    ->  block_0(...); block_1(...); block_2(...); block_1(...); block_3(...)

The cuts fall around the work on each group of heads. Weights become arguments, so two blocks are
the same if their code and their fixed sizes are. Scans stay outside the blocks, and so does the
joining of groups' heads, which under a plan differs from layer to layer.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from .graphs import op

Shape = tuple[int | None, ...]  # None where the size differs from step to step
Compiler = Callable[[fx.GraphModule, Sequence[Shape]], Callable[..., Any]]


def trace_shapes(gm: fx.GraphModule, examples: Sequence[Sequence[Tensor]]) -> None:
    """Run the graph on inputs of different sizes, and note each ``shape`` and ``dtype``."""

    class Recorder(fx.Interpreter):
        def run_node(self, node: Node) -> Any:
            value = super().run_node(node)
            if isinstance(value, Tensor):
                before = node.meta.get("shape", value.shape)
                shape = tuple(
                    a if a == b else None for a, b in zip(before, value.shape, strict=True)
                )
                node.meta.update(shape=shape, dtype=value.dtype)
            node.meta["is_size"] = isinstance(value, int | float)
            return value

    for inputs in examples:
        Recorder(gm).run(*inputs)


def split_blocks(gm: fx.GraphModule, compile_block: Compiler) -> fx.GraphModule:
    """Needs ``trace_shapes``. ``compile_block`` is called once for each distinct block."""
    graph, outer, compiled = fx.Graph(), dict[Node, Node](), dict[object, Callable[..., Any]]()

    def outside(node: Node) -> Node:
        if node not in outer:
            outer[node] = graph.node_copy(node, outside)
        return outer[node]

    for node in gm.graph.find_nodes(op="placeholder"):
        outside(node)
    work = [
        n for n in gm.graph.nodes if n.op in ("call_function", "call_module") and not _is_size(n)
    ]
    for label, run in itertools.groupby(work, _label):
        nodes = list(run)
        if label == "uncompiled":
            for node in nodes:
                outside(node)
            continue
        block, inputs, outputs = _extract(nodes)
        key = block.code, *((n.meta["shape"], n.meta["dtype"]) for n in inputs)
        if key not in compiled:
            compiled[key] = compile_block(block, [n.meta["shape"] for n in inputs])
        results = graph.call_function(compiled[key], tuple(map(outside, inputs)))
        for i, node in enumerate(outputs):
            outer[node] = graph.call_function(operator.getitem, (results, i))
    outside(gm.graph.output_node())
    return fx.GraphModule(gm, graph)


def _is_size(node: Node) -> bool:
    return node.meta.get("is_size", False)


def _label(node: Node) -> object:
    scan = op(node.args[0] if op(node) == "getitem" else node) == "call_module"
    return "uncompiled" if scan or node.meta.get("uncompiled") else node.meta.get("group")


def _extract(nodes: list[Node]) -> tuple[fx.GraphModule, list[Node], list[Node]]:
    graph, inner, inputs = fx.Graph(), dict[Node, Node](), list[Node]()

    def inside(node: Node) -> Node:
        if node not in inner and _is_size(node):  # recomputed, or it would be taken for a constant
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
    outputs = [n for n in nodes if not set(n.users) <= set(nodes)]
    graph.output(tuple(inner[n] for n in outputs))
    return fx.GraphModule({}, graph), inputs, outputs
