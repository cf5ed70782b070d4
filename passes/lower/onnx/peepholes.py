"""Small rewrites of an ONNX graph, for what translating one operation at a time cannot see.

A peephole gets a node. It returns a value to use in place of its result, or None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Peephole = Callable[[ir.Node], ir.Value | None]


class Peepholes(ir.passes.InPlacePass):
    """Tries ``peepholes`` on the main graph's nodes, and ``in_loops`` on those of subgraphs."""

    def __init__(self, *peepholes: Peephole, in_loops: Sequence[Peephole] = ()) -> None:
        self.peepholes = peepholes
        self.in_loops = in_loops

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in list(model.graph.all_nodes()):
            for peephole in self.peepholes if node.graph is model.graph else self.in_loops:
                if (new := peephole(node)) is not None and _replace(node.outputs[0], new):
                    node = new.producer() or node
        return ir.passes.PassResult(model, modified=True)


class ForgetShapes(ir.passes.InPlacePass):
    """Drops the shapes of intermediate values, which only our own passes needed."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            value.shape = value.shape if value.is_graph_output() else None
        return ir.passes.PassResult(model, modified=True)


def merge_transposes(node: ir.Node) -> ir.Value | None:
    """Transpose(Transpose(x)) -> Transpose(x)"""
    if (first := fed_by(node, "Transpose", "Transpose")) is None:
        return None
    order = [_perm(first)[dim] for dim in _perm(node)]
    return add_before(node, "Transpose", first.inputs, perm=order)[0]


def transpose_as_reshape(node: ir.Node) -> ir.Value | None:
    """Transpose(x) -> Reshape(x), which copies nothing, if only sizes of 1 change their places."""
    if node.op_type != "Transpose" or (shape := node.outputs[0].shape) is None:
        return None
    moved = [dim for dim, size in zip(_perm(node), shape, strict=True) if size != 1]
    if moved != sorted(moved):
        return None
    x = unreshaped(node)
    if x.shape == shape:
        return x
    # Reshape copies its input's size for a 0, and works out one -1.
    old = dict(enumerate(x.shape or ()))
    sizes = [n if isinstance(n, int) else 0 if old.get(d) == n else -1 for d, n in enumerate(shape)]
    if sizes.count(-1) > 1 or 0 in shape:
        return None
    return add_before(node, "Reshape", [x, integers(node, sizes)])[0]


def merge_reshapes(node: ir.Node) -> ir.Value | None:
    """Reshape(Reshape(x)) -> Reshape(x), or x if that has the shape already."""
    if node.op_type != "Reshape":
        return None
    x = unreshaped(node)
    shape = node.outputs[0].shape
    if shape is not None and x.shape == shape:
        return x
    if x is node.inputs[0]:
        return None
    allowzero = node.attributes["allowzero"].value
    return add_before(node, "Reshape", [x, node.inputs[1]], allowzero=allowzero)[0]


def transpose_last(node: ir.Node) -> ir.Value | None:
    """Unsqueeze(Transpose(x)) -> Transpose(Unsqueeze(x)), which a following MatMul can absorb."""
    first = fed_by(node, "Unsqueeze", "Transpose")
    if first is None or _perm(first) != [0, 1, 3, 2] or constant(node.inputs[1]) != [2]:
        return None
    wider = add_before(node, "Unsqueeze", [first.inputs[0], node.inputs[1]])
    return add_before(node, "Transpose", wider, perm=[0, 1, 2, 4, 3])[0]


def shorten_sort(node: ir.Node) -> ir.Value | None:
    """TopK(x, n)[:k] -> TopK(x, k)"""
    if (top := fed_by(node, "Slice", "TopK")) is None or (shape := node.outputs[0].shape) is None:
        return None
    start, _, axes, step = map(constant, node.inputs[1:])
    attributes = {name: attribute.value for name, attribute in top.attributes.items()}
    axis = attributes["axis"] % len(shape)
    count = shape[axis]
    if (start, axes, step) != ([0], [axis], [1]) or not isinstance(count, int):
        return None
    fewer = add_before(
        node, "TopK", [top.inputs[0], integers(node, [count])], outputs=2, **attributes
    )
    return fewer[list(top.outputs).index(operand(node))]


def dequantize_at_once(node: ir.Node) -> ir.Value | None:
    """Mul(Cast(bytes), number) -> DequantizeLinear(bytes, number), in one pass and not two."""
    if (cast := fed_by(node, "Mul", "Cast")) is None:
        return None
    packed = operand(cast)
    factor = operand(node, 1)
    if (packed.dtype, factor.dtype) != (ir.DataType.UINT8, ir.DataType.FLOAT):
        return None
    is_number = isinstance(constant(factor), float)
    return add_before(node, "DequantizeLinear", [packed, factor])[0] if is_number else None


def _replace(old: ir.Value, new: ir.Value) -> bool:
    """Use ``new`` in place of ``old``, and return whether that was possible."""
    if old.is_graph_output():
        if new.producer() is None or new.is_graph_output():  # it has a name that must stay
            return False
        new.name, old.name = old.name, new.name
    new.type, new.shape = new.type or old.type, old.shape or new.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return True


def operand(node: ir.Node, number: int = 0) -> ir.Value:
    value = node.inputs[number]
    assert value is not None
    return value


def fed_by(node: ir.Node, kind: str, earlier_kind: str) -> ir.Node | None:
    """Return the node that makes this one's first input, if both are of the given kinds."""
    earlier = operand(node).producer() if node.op_type == kind else None
    return earlier if earlier is not None and earlier.op_type == earlier_kind else None


def unreshaped(node: ir.Node) -> ir.Value:
    """Return a node's first input as it was before any Reshapes."""
    earlier = fed_by(node, node.op_type, "Reshape")
    return operand(node) if earlier is None else unreshaped(earlier)


def _perm(node: ir.Node) -> list[int]:
    return list(node.attributes["perm"].as_ints())


def constant(value: ir.Value | None) -> Any:
    """Return a constant of at most one element as a Python number or list, or else None."""
    tensor = None if value is None else value.const_value
    return tensor.numpy().tolist() if tensor is not None and tensor.size <= 1 else None


def integers(node: ir.Node, values: list[int]) -> ir.Value:
    name = f"sizes_{'_'.join(map(str, values))}"
    return add_weight(node, name, np.array(values, np.int64))


def add_weight(node: ir.Node, name: str, array: np.ndarray) -> ir.Value:
    """Return the initializer of this name in a node's graph, after adding it if it is new."""
    assert node.graph is not None
    if name not in node.graph.initializers:
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        node.graph.register_initializer(value)
    return node.graph.initializers[name]


def add_before(
    node: ir.Node, kind: str, inputs: Sequence[ir.Value | None], outputs: int = 1, **attributes: Any
) -> Sequence[ir.Value]:
    """Add a node before ``node``, with a name of ours: a loop's graph would reuse a taken one."""
    assert node.graph is not None
    name = f"{node.name}_{len(node.graph)}"
    results = [ir.val(f"{name}_{number}") for number in range(outputs)]
    node.prepend(ir.node(kind, inputs, attributes, outputs=results, name=name))
    return results
