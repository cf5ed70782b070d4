"""Store the weights of products in 8 or 4 bits, and let go of the floats.

    linear(x, W, b)                  ->     rounded_linear(x, codes, scales) + b
    expert_linear(x, W, experts)            rounded_expert_linear(x, codes, scales, experts)
    embedding(W, ids)                       rounded_embedding(ids, codes, scales)

The head and the token embeddings keep 8 bits, and if they are tied they share their codes.
Routers stay as they are, since a small error there chooses another expert.
"""

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from sh_compile.ops import quantized_weights, slots
from ..analysis.projections import Projection, find_projections, is_head, is_router
from ..ir import Emitter, before, facts, graphs
from ..ir.nodes import aten, op, source


def quantize_weights(gm: fx.GraphModule, bits: int) -> fx.GraphModule:
    stored = _Stored(gm, bits)
    chosen = [p for p in find_projections(gm) if _is_constant(p.weight) and not is_router(p)]
    for p, keep_eight in [(p, is_head(p)) for p in chosen]:
        with before(gm, p.node) as emit:
            p.node.replace_all_uses_with(_product(emit, stored, p, keep_eight))
    by_position = graphs.descendants(gm, graphs.find(gm, slots.token_positions))
    for node in graphs.find(gm, aten.embedding.default):
        if node in by_position or not _is_constant(source(node)):
            continue
        if len(table := _value(source(node))) >= facts(gm).vocab_size and table.is_floating_point():
            with before(gm, node) as emit:
                operands = source(node, 1), *stored(emit, table, True), table.shape[1], table.dtype
                node.replace_all_uses_with(
                    _like(emit, node, quantized_weights.QUANTIZED_EMBEDDING, *operands)
                )
    return graphs.finish(gm)


class _Stored:
    """Rounds each matrix once, however many nodes read it."""

    def __init__(self, gm: fx.GraphModule, bits: int) -> None:
        self.bits = bits
        self.own = {x.data_ptr() for x in gm.state_dict().values()}  # others are freed and reused
        self.done: dict[object, quantized_weights.QuantizedWeight] = {}

    def __call__(self, emit: Emitter, matrix: Tensor, keep_eight: bool = False) -> list[Node]:
        """The codes and scales of [outputs, inputs], or of such a matrix for each expert."""
        key = matrix.data_ptr(), matrix.shape, matrix.stride()
        if key not in self.done or key[0] not in self.own:
            bits = 8 if keep_eight else self.bits
            each = [
                quantized_weights.quantize_matrix(x, bits)
                for x in matrix.reshape(-1, *matrix.shape[-2:])
            ]
            stacked = quantized_weights.QuantizedWeight(*map(torch.stack, zip(*each, strict=True)))
            self.done[key] = stacked if matrix.ndim == 3 else each[0]
        return [emit.constant(*named) for named in self.done[key]._asdict().items()]


def _product(emit: Emitter, stored: _Stored, p: Projection, keep_eight: bool) -> Node:
    x, matrix = source(p.node), _value(p.weight)  # anew: the input may have been replaced
    if op(p.node) == "expert_linear":
        operands = x, *stored(emit, matrix.mT), matrix.shape[2], source(p.node, 2)
        return _like(emit, p.node, quantized_weights.QUANTIZED_EXPERT_LINEAR, *operands)
    operands = x, *stored(emit, matrix, keep_eight), len(matrix)
    y = _like(emit, p.node, quantized_weights.QUANTIZED_LINEAR, *operands)
    return y if p.bias is None else _like(emit, p.node, aten.add.Tensor, y, p.bias)


def _like(emit: Emitter, old: Node, target: torch._ops.OpOverload, *args: object) -> Node:
    return emit.shaped(old.meta.get("val"), target, *args)


def _is_constant(node: Node) -> bool:
    return all(n.op != "placeholder" for n in graphs.ancestors([node]))


def _value(node: Node) -> Tensor:
    gm = graphs.owner(node)
    for part in (n for n in graphs.ancestors([node]) if n.op == "get_attr"):
        if (kind := type(graphs.attribute(gm, part))) not in (Tensor, nn.Parameter):
            raise ValueError(
                f"weight_bits needs plain weights, but {part.target} is a {kind.__name__}"
            )
    return graphs.compute(gm, node).detach()
