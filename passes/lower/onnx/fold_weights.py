"""Peepholes that make a weight of what is computed from weights alone.

The new weight is computed only as the file is written, so that no second copy of a model is held.
``peepholes.py`` says what a peephole is given and returns.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir


def convert_weight(node: ir.Node) -> ir.Value | None:
    """Cast(weight) -> weight, between floating types."""
    stored = _own_weights(node) if node.op_type == "Cast" else []
    if not stored:
        return None
    (weight,) = stored
    dtype = ir.DataType(node.attributes["to"].as_int())
    if not (weight.dtype.is_floating_point() and dtype.is_floating_point()):
        return None
    return _deferred(
        node, lambda: weight.numpy().astype(dtype.numpy()), dtype, weight.shape.numpy()
    )


def join_weights(node: ir.Node) -> ir.Value | None:
    """Concat(weights) -> weight"""
    if node.op_type != "Concat" or node.attributes["axis"].value != 0:
        return None
    parts = _own_weights(node)
    if not parts:
        return None
    shapes = [part.shape.numpy() for part in parts]
    shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
    return _deferred(
        node, lambda: np.concatenate([x.numpy() for x in parts]), parts[0].dtype, shape
    )


def _own_weights(node: ir.Node) -> list[ir.TensorProtocol]:
    """Return a node's inputs if all are weights that nothing else reads, or else none."""
    unshared = [x.const_value for x in node.inputs if x is not None and x.consumers() == (node,)]
    weights = [x for x in unshared if x is not None]
    return weights if len(weights) == len(node.inputs) else []


def _deferred(
    node: ir.Node, compute: Callable[[], np.ndarray], dtype: ir.DataType, shape: Sequence[int]
) -> ir.Value:
    assert node.graph is not None
    name = f"{node.outputs[0].name}_weight"
    own_shape = ir.Shape(shape)
    tensor = ir.LazyTensor(lambda: ir.Tensor(compute(), dtype), dtype, own_shape, name=name)
    value = ir.val(name, dtype, own_shape, const_value=tensor)
    node.graph.register_initializer(value)
    return value
