"""Finds the work that ONNX Runtime has left to the CPU, though it was meant for a GPU."""

from collections import Counter
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort


def operators_on_cpu(session: ort.InferenceSession, path: Path) -> Counter[str]:
    """Count the nodes that read data and run on the CPU. Arithmetic on shapes belongs there."""
    on_shapes = nodes_on_shapes(ir.load(path).graph)
    return Counter(
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name == "CPUExecutionProvider"
        for node in subgraph.get_nodes()
        if node.name not in on_shapes
    )


def nodes_on_shapes(graph: ir.Graph) -> set[str | None]:
    """Return the names of the nodes whose results follow from shapes and constants alone."""
    on_shapes: set[ir.Node] = set()

    def is_known(value: ir.Value | None) -> bool:
        if value is None or value.producer() in on_shapes:
            return True
        return value.is_initializer() and not value.is_graph_input()

    for node in graph.all_nodes():  # which are in topological order
        if node.op_type in ("Shape", "Size") or all(map(is_known, node.inputs)):
            on_shapes.add(node)
    return {node.name for node in on_shapes}
