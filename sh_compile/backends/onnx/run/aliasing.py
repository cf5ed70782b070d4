"""The proof that a state input and its output may be bound to one buffer.

The *state* is the cache's tensors, which the graph takes and returns updated. ONNX Runtime does not
know that an input and an output alias, and runs nodes in any order that the edges allow. So every
node that reads the old state must have a path to the node that writes the new one.
"""

import onnx_ir as ir

# These may hand on their input's memory, or be fused into the node that reads their result.
VIEWS = frozenset({
    "Cast", "Dropout", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose",
    "Unsqueeze",
})  # fmt: skip
READ_NO_DATA = frozenset({"Shape", "Size"})
ELEMENTWISE = frozenset({"Add", "Sub", "Mul", "Where"})


def find_hazard(graph: ir.Graph, old_name: str, new_name: str) -> str | None:
    """Return why input ``old_name`` and output ``new_name`` may not share a buffer, or None."""
    old = next(value for value in graph.inputs if value.name == old_name)
    writer = next(value for value in graph.outputs if value.name == new_name).producer()
    # ONNX Runtime may let the node before a view write straight into the view's buffer.
    if writer is None or writer.op_type in VIEWS:
        return f"{new_name} is not written directly, but through a view"
    if writer.op_type == "ScatterND" and writer.inputs[0] is not old:
        return f"the scatter that writes {new_name} does not read {old_name} directly"

    waited_for = {writer}
    for node in reversed(graph):  # which is in topological order
        if node in waited_for:
            waited_for.update(node.predecessors())
    aliases = [old]
    while aliases:
        alias = aliases.pop()
        if alias.is_graph_output():
            return f"{alias.name} hands out the old contents of {old_name}"
        for reader, operand in alias.uses():
            if reader is writer:
                scatters = writer.op_type == "ScatterND" and operand == 0
                if alias is not old or not (scatters or writer.op_type in ELEMENTWISE):
                    return f"{writer.op_type} would overwrite {old_name} while it reads it"
            elif reader.domain:
                return f"it is not known what {reader.op_type} does with {old_name}"
            elif reader.op_type in VIEWS:
                aliases += reader.outputs
            elif reader.op_type not in READ_NO_DATA and reader not in waited_for:
                return f"{reader.op_type} {reader.name} may read {old_name} after it is overwritten"
    return None
