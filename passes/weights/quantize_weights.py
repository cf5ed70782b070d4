"""Store the weights of the model's layers in 8 or 4 bits, and let go of the floats.

    linear(x, W, b)                  ->     rounded_linear(x, packed, scales) + b
    expert_linear(x, W, experts)            rounded_expert_linear(x, packed, scales, experts)
    embedding(W, ids)                       rounded_embedding(ids, packed, scales)

The LM head and the token embeddings keep 8 bits, and if they are tied they share their storage. A
matmul with a constant stays in floats in three cases:

- its input does not come from the tokens, as when positions meet RoPE's frequencies;
- its result is an angle, whose error grows with the position;
- it is a router, where a small error chooses another expert.
"""

from collections.abc import Collection

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from sh_compile.ops import quantized_weights, slots
from sh_compile.ops.quantized_weights import QuantizedWeight
from ..analysis.projections import Projection, find_projections, is_angle, is_head, is_router
from ..ir import Emitter, before, facts, graphs, steps
from ..ir.nodes import aten, is_size, op, source


def quantize_weights(
    gm: fx.GraphModule, bits: int, modules: Collection[str] | None = None
) -> fx.GraphModule:
    """Quantize every layer, or only those of the user's modules with these paths."""

    def is_wanted(node: Node) -> bool:
        return modules is None or graphs.module_path(node) in modules

    storage = _Storage(gm)
    layers = [(p, 8 if is_head(p) else bits) for p in _layers(gm) if is_wanted(p.node)]
    lookups = [node for node in _token_lookups(gm) if is_wanted(node)]
    for layer, layer_bits in layers:
        with before(gm, layer.node) as emit:
            layer.node.replace_all_uses_with(_quantized_matmul(emit, storage, layer, layer_bits))
    for node in lookups:
        with before(gm, node) as emit:
            node.replace_all_uses_with(_quantized_lookup(emit, storage, node))
    return graphs.finish(gm)


def _layers(gm: fx.GraphModule) -> list[Projection]:
    from_tokens = _from_token_values(gm)
    matmuls = (p for p in find_projections(gm) if p.x in from_tokens and _is_constant(p.weight))
    return [p for p in matmuls if not is_router(p) and not is_angle(p)]


def _from_token_values(gm: fx.GraphModule) -> set[Node]:
    """Return the nodes that depend on which tokens a step has, and not just on how many."""

    def readers(node: Node) -> list[Node]:
        return [n for n in node.users if not is_size(n) and n.target is not slots.real_tokens]

    return graphs.reachable([steps.inputs(gm).tokens], readers)


def _token_lookups(gm: fx.GraphModule) -> list[Node]:
    """Return the lookups in a table of token embeddings. Tables of positions stay floats."""
    by_position = graphs.descendants(gm, graphs.find(gm, slots.token_positions))
    lookups = []
    for node in graphs.find(gm, aten.embedding.default):
        if node not in by_position and _is_constant(source(node)):
            table = _value(source(node))
            if len(table) >= facts(gm).vocab_size and table.is_floating_point():
                lookups.append(node)
    return lookups


class _Storage:
    """Quantizes each matrix once, however many nodes read it."""

    def __init__(self, gm: fx.GraphModule) -> None:
        # Only a stored weight is known by its address. A computed matrix is freed at once, and the
        # next one may get the same address.
        self._lasting = {x.data_ptr() for x in gm.state_dict().values()}
        self._done: dict[object, QuantizedWeight] = {}

    def add(self, emit: Emitter, matrix: Tensor, bits: int) -> list[Node]:
        """Add the packed integers and scales of [outputs, inputs], or of one for each expert."""
        key = matrix.data_ptr(), matrix.shape, matrix.stride(), bits
        if key not in self._done or matrix.data_ptr() not in self._lasting:
            matrices = matrix.reshape(-1, *matrix.shape[-2:])
            each = [quantized_weights.quantize_matrix(x, bits) for x in matrices]
            stacked = QuantizedWeight(*map(torch.stack, zip(*each, strict=True)))
            self._done[key] = stacked if matrix.ndim == 3 else each[0]
        return [emit.constant(name, x) for name, x in self._done[key]._asdict().items()]


def _quantized_matmul(emit: Emitter, storage: _Storage, layer: Projection, bits: int) -> Node:
    x = source(layer.node)  # and not layer.x, which an earlier layer's node may have replaced
    matrix = _value(layer.weight)
    result = layer.node.meta.get("val")
    if op(layer.node) == "expert_linear":
        packed, scales = storage.add(emit, matrix.mT, bits)
        target = quantized_weights.QUANTIZED_EXPERT_LINEAR
        experts = source(layer.node, 2)
        return emit.shaped(result, target, x, packed, scales, matrix.shape[2], experts)
    packed, scales = storage.add(emit, matrix, bits)
    y = emit.shaped(result, quantized_weights.QUANTIZED_LINEAR, x, packed, scales, len(matrix))
    return y if layer.bias is None else emit.shaped(result, aten.add.Tensor, y, layer.bias)


def _quantized_lookup(emit: Emitter, storage: _Storage, node: Node) -> Node:
    table = _value(source(node))
    packed, scales = storage.add(emit, table, bits=8)
    target = quantized_weights.QUANTIZED_EMBEDDING
    ids = source(node, 1)
    return emit.shaped(
        node.meta.get("val"), target, ids, packed, scales, table.shape[1], table.dtype
    )


def _is_constant(node: Node) -> bool:
    return all(n.op != "placeholder" for n in graphs.ancestors([node]))


def _value(node: Node) -> Tensor:
    """Compute a constant, or raise if it reads a tensor subclass."""
    gm = graphs.owner(node)
    for weight in (n for n in graphs.ancestors([node]) if n.op == "get_attr"):
        kind = type(graphs.attribute(gm, weight))
        if kind not in (Tensor, nn.Parameter):
            raise ValueError(
                f"weight_bits needs plain weights, but {weight.target} is a {kind.__name__}"
            )
    return graphs.compute(gm, node).detach()
