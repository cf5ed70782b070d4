"""Peepholes for the body of a recurrent layer's loop over tokens (an ONNX ``Scan``).

The body's time goes into reading and writing the whole recurrent state, so each rewrite saves one
such pass. ``peepholes.py`` says what a peephole is given and returns.
"""

import onnx_ir as ir

from .peepholes import add_before, constant, fed_by, operand


def expand_last(node: ir.Node) -> ir.Value | None:
    """Mul(x, Expand(y)) -> Expand(Mul(x, y)), and no Expand if x has the whole shape."""
    if node.op_type not in ("Mul", "Exp") or (shape := node.outputs[0].shape) is None:
        return None
    *others, last = (operand(node, number) for number in range(len(node.inputs)))
    if (expand := last.producer()) is None or expand.op_type != "Expand":
        return None
    small = add_before(node, node.op_type, [*others, expand.inputs[0]])[0]
    if any(x.shape == shape for x in others):
        return small
    return add_before(node, "Expand", [small, expand.inputs[1]])[0]


def sum_as_matmul(node: ir.Node) -> ir.Value | None:
    """ReduceSum(Mul(matrices, columns), -2) -> MatMul(Transpose(columns), matrices)"""
    if (product := fed_by(node, "ReduceSum", "Mul")) is None or node.attributes["keepdims"].value:
        return None
    matrices = operand(product)
    columns = operand(product, 1)
    if matrices.shape is None or columns.shape != ir.Shape([*matrices.shape[:-1], 1]):
        return None
    rank = len(matrices.shape)
    if rank < 2 or constant(node.inputs[1]) not in ([-2], [rank - 2]):
        return None
    rows = add_before(node, "Transpose", [columns], perm=[*range(rank - 2), rank - 1, rank - 2])
    summed = add_before(node, "MatMul", [*rows, matrices])
    return add_before(node, "Squeeze", [*summed, node.inputs[1]])[0]


def restore_rows(node: ir.Node) -> ir.Value | None:
    """Where(real, new, old) -> ScatterND(new, padding rows, old[padding rows])

    ``real`` has one value for each row, and most steps have no padding rows.
    """
    if node.op_type != "Where":
        return None
    real, new, old = (operand(node, number) for number in range(3))
    if new.shape is None or len(new.shape) < 3 or old.shape != new.shape:
        return None
    if real.shape != ir.Shape([new.shape[0], *[1] * (len(new.shape) - 1)]):
        return None
    places = add_before(node, "NonZero", add_before(node, "Not", [real]))  # [rank, rows]
    rows = add_before(node, "Gather", [*places, *add_before(node, "Constant", [], value_int=0)])
    index = add_before(
        node, "Unsqueeze", [*rows, *add_before(node, "Constant", [], value_ints=[1])]
    )
    restored = add_before(node, "Gather", [old, *rows])
    return add_before(node, "ScatterND", [new, *index, *restored])[0]
