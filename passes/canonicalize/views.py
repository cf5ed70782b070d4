"""Rules for ``normalize``, which bring torch's many names for a view to the few that passes know.

    x.flatten(0, 1), x.unflatten(...), x.view_as(y)         reshape(x, shape)
    x.mT                                              ->    transpose(x, -2, -1)
    x.expand_as(y)                                          expand(x, shape)
    x.chunk(3, -1)                                          split(x, size, -1)

``ExportedProgram.run_decompositions`` would do the same, but takes twice as long as the export.
"""

from collections.abc import Callable

from torch.fx import Node

from ..ir import Emitter
from ..ir.nodes import arguments, aten, sizes, source


def _shaped_by(target: Callable[..., object]) -> Callable[[Emitter, Node], Node]:
    """Return a rule that calls ``target`` with the node's operand and its result's shape."""

    def rule(emit: Emitter, node: Node) -> Node:
        shape = [emit.size(size) for size in sizes(node)]
        return emit.shaped(node.meta["val"], target, source(node), shape)

    return rule


def _matrix_transpose(emit: Emitter, node: Node) -> Node:
    return emit.shaped(node.meta["val"], aten.transpose.int, source(node), -2, -1)


def _chunk(emit: Emitter, node: Node) -> Node | None:
    dim = arguments(node)["dim"]
    size = node.meta["val"][0].shape[dim]
    if not isinstance(size, int):  # it cuts the sequence, which verify_locality refuses
        return None
    return emit.shaped(node.meta["val"], aten.split.Tensor, source(node), size, dim)


VIEW_RULES: dict[str, Callable[[Emitter, Node], Node | None]] = {
    **dict.fromkeys(
        ("flatten", "unflatten", "view_as", "reshape_as"), _shaped_by(aten.reshape.default)
    ),
    "expand_as": _shaped_by(aten.expand.default),
    "mT": _matrix_transpose,
    "chunk": _chunk,
}
