"""Make one kernel of the slicing, negating and joining with which RoPE turns its pairs.

    cat([-x[..., d:], x[..., :d]], -1)              ->     x @ P
    stack([-x[..., 1::2], x[..., ::2]], -1)                (x @ P).unflatten(-1, [d, 2])

Each column of P has one entry, 1 or -1, so the matmul rounds nothing.
"""

import torch
from torch import Tensor, fx
from torch.fx import Node

from ...ir import before, graphs
from ...ir.nodes import arguments, aten, dtype, is_tensor, op, result_number, sizes, source

WIDEST = 256  # the matmul's cost grows with the square of the width


def fuse_rotations(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, aten.cat.default) + graphs.find(gm, aten.stack.default):
        parts = arguments(node)["tensors"]
        # A join without a negation is not RoPE's. It may hold infinities, and 0 * inf is NaN.
        if "neg" not in map(op, parts):
            continue
        slices = [selection for part in parts if (selection := _selection(part)) is not None]
        all_of_one_tensor = len(slices) == len(parts) and len({x for x, _ in slices}) == 1
        if not all_of_one_tensor or not _is_along_width(node):
            continue
        x = slices[0][0]
        columns = [matrix for _, matrix in slices]
        matrix = torch.cat(columns, 1) if op(node) == "cat" else torch.stack(columns, 2)
        with before(gm, node) as emit:
            turn = emit.constant("turn", matrix.flatten(1))
            val = node.meta["val"].flatten(len(sizes(x)) - 1)
            new = emit.shaped(val, aten.matmul.default, x, turn)
            if op(node) == "stack":
                new = emit.shaped(node.meta["val"], aten.unflatten.int, new, -1, matrix.shape[1:])
        node.replace_all_uses_with(new)
    return graphs.finish(gm)


def _selection(node: Node) -> tuple[Node, Tensor] | None:
    """Return ``x`` and ``P`` if the node is ``x @ P``, being a slice of ``x`` or its negative."""
    if op(node) == "neg":
        operand = _selection(source(node))
        return operand and (operand[0], -operand[1])
    cut = source(node) if op(node) == "getitem" else node
    if op(cut) not in ("slice", "split", "split_with_sizes") or len(cut.all_input_nodes) > 1:
        return None
    x = source(cut)
    if not is_tensor(x) or not _is_along_width(cut, x):
        return None
    width = sizes(x)[-1]
    if width.per_token or width.fixed > WIDEST or not dtype(x).is_floating_point:
        return None
    # The same cut of an identity matrix gives P.
    named = arguments(cut) | {"self": torch.eye(width.fixed, dtype=dtype(x)), "dim": 1}
    columns = cut.target(*named.values())  # type: ignore[operator]
    return x, columns if cut is node else columns[result_number(node)]


def _is_along_width(node: Node, like: Node | None = None) -> bool:
    like = like or node
    return is_tensor(like) and arguments(node)["dim"] in (-1, len(sizes(like)) - 1)
