"""Work on the heads of queries, keys and values while they still lie side by side.

    q, k, v = Split(x [N, W])                     qk, v = Split(Reshape(x, [N, W / D, D]))
    q = rope(Reshape(q, [N, heads, D]))     ->    q, k = Split(rope(qk))
    k = rope(Reshape(k, [N, heads, D]))
    v = Reshape(v, [N, heads, D])

To an interpreter each node is a kernel to call, and in decode that costs more than its arithmetic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .peepholes import add_before, add_weight, constant, integers, operand


class Rope(NamedTuple):
    """``result = x * cos + (x @ turn) * sin``, as ``fuse_rotations`` leaves it."""

    cos: ir.Value  # [N, 1, D]
    sin: ir.Value
    turn: ir.Value
    result: ir.Value

    def is_like(self, other: "Rope") -> bool:
        ours = self.turn.const_value
        theirs = other.turn.const_value
        assert ours is not None and theirs is not None
        is_same_turn = np.array_equal(ours.numpy(), theirs.numpy())
        return self.cos is other.cos and self.sin is other.sin and is_same_turn


class JoinHeads(ir.passes.InPlacePass):
    """Needs the shapes of values, and equal nodes merged. It leaves the old nodes unused."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for node in list(model.graph):
            if node.op_type == "Split" and (parts := _in_heads(node)):
                _join(node, parts)
        model.graph.sort()  # the first layer may now need `cos` and `sin` earlier
        return ir.passes.PassResult(model, modified=True)


def _in_heads(split: ir.Node) -> list[ir.Value] | None:
    """Return the parts of a matrix [N, W] as [N, heads, D], if nothing else is made of them."""
    parts = []
    for output in split.outputs:
        reshape = _only_reader(output, "Reshape")
        if reshape is None or output.shape is None or len(output.shape) != 2:
            return None
        part = reshape.outputs[0]
        if part.shape is None or len(part.shape) != 3 or part.shape[0] != output.shape[0]:
            return None
        if not (part.shape.is_static(1) and part.shape.is_static(2)):
            return None
        parts.append(part)
    have_one_width = len({_size(part, 2) for part in parts}) == 1
    return parts if split.attributes["axis"].value == 1 and have_one_width else None


def _join(split: ir.Node, parts: list[ir.Value]) -> None:
    heads = [_size(part, 1) for part in parts]
    shape = integers(split, [-1, sum(heads), _size(parts[0], 2)])
    (whole,) = add_before(split, "Reshape", [operand(split), shape])
    first, second, *_ = [*map(_rope, parts), None]
    if first is None or second is None or not first.is_like(second):
        ir.convenience.replace_all_uses_with(parts, _split(split, whole, heads))
        return
    both, *others = _split(split, whole, [heads[0] + heads[1], *heads[2:]])
    ir.convenience.replace_all_uses_with(parts[2:], others)

    tables = [first.cos, first.sin]
    queries = first.result
    scaled = _only_reader(queries, "Mul")
    if scaled is not None and (factors := _factors(scaled, heads[:2])) is not None:
        # The scale of the scores goes into the tables, which all layers share.
        tables = [add_before(split, "Mul", [table, factors])[0] for table in tables]
        queries = scaled.outputs[0]
    cos, sin = tables
    (straight,) = add_before(split, "Mul", [both, cos])
    (turned,) = add_before(split, "MatMul", [both, first.turn])
    (turned,) = add_before(split, "Mul", [turned, sin])
    (rotated,) = add_before(split, "Add", [straight, turned])
    results = [queries, second.result]
    ir.convenience.replace_all_uses_with(results, _split(split, rotated, heads[:2]))


def _factors(scaled: ir.Node, heads: list[int]) -> ir.Value | None:
    """If a node scales the queries by a number, return that for their heads and 1 for the keys."""
    scale = operand(scaled, 1)
    if scale.dtype != ir.DataType.FLOAT or not isinstance(number := constant(scale), float):
        return None
    name = f"{scale.name}_for_{heads[0]}_of_{sum(heads)}"
    return add_weight(scaled, name, np.array([[number], [1]], np.float32).repeat(heads, 0))


def _rope(x: ir.Value) -> Rope | None:
    """Match RoPE of ``x`` [N, heads, D], if nothing else reads it and all heads turn alike."""
    readers = {node.op_type: node for node in x.consumers() if node.inputs[0] is x}
    if len(x.uses()) != 2 or readers.keys() != {"Mul", "MatMul"}:
        return None
    straight = readers["Mul"]
    turned = _only_reader(readers["MatMul"].outputs[0], "Mul")
    total = _only_reader(straight.outputs[0], "Add")
    if turned is None or total is None or _only_reader(turned.outputs[0], "Add") is not total:
        return None
    turn = operand(readers["MatMul"], 1)
    rope = Rope(operand(straight, 1), operand(turned, 1), turn, total.outputs[0])
    is_matrix = turn.const_value is not None and len(turn.const_value.shape) == 2
    shapes = rope.cos.shape, rope.sin.shape
    are_shared = all(shape is not None and len(shape) == 3 and shape[1] == 1 for shape in shapes)
    is_in_order = turned.inputs[0] is readers["MatMul"].outputs[0]
    return rope if is_matrix and are_shared and is_in_order else None


def _split(node: ir.Node, x: ir.Value, heads: list[int]) -> Sequence[ir.Value]:
    return add_before(node, "Split", [x, integers(node, heads)], len(heads), axis=1)


def _only_reader(value: ir.Value, kind: str) -> ir.Node | None:
    """Return a value's one reader, if it is of this kind and neither leaves the graph."""
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    (reader,) = value.consumers()
    is_inner = reader.graph is value.graph and not reader.outputs[0].is_graph_output()
    return reader if reader.op_type == kind and is_inner else None


def _size(value: ir.Value, dim: int) -> int:
    size = value.shape and value.shape[dim]
    assert isinstance(size, int)
    return size
