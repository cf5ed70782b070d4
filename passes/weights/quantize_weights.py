"""Store the weights of the model's layers in 8 or 4 bits, and let go of the floats.

    linear(x, W, b)                  ->     rounded_linear(x * factors, packed, scales) + b
    expert_linear(x, W, experts)            rounded_expert_linear(x * factors, ..., experts)
    embedding(W, ids)                       rounded_embedding(ids, packed, scales)

There are factors (``balance.py``) only if the activations have been measured. The LM head and the
token embeddings keep 8 bits, and if they are tied they share their storage. So do the last layers:
no later layer makes up for their errors, and they reach the logits several times as strongly.

Weights that came quantized are packed as they are (``analysis/checkpoints.py``).
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops import quantized_weights
from sh_compile.ops.checkpoint_weights import DEQUANTIZE_GROUPS
from sh_compile.ops.quantized_weights import QuantizedWeight
from sh_compile.progress import ignore_progress
from ..analysis.activations import Activations
from ..analysis.checkpoints import exact_weights
from ..analysis.layers import count_weights, find_layers, find_token_lookups, matrix_of, value_of
from ..analysis.projections import Projection, is_head
from ..ir import Emitter, before, facts, graphs
from ..ir.nodes import aten, op, source
from .balance import Balance, balance, column_energy

# The share of the layers' weights that may keep 8 bits. With the scales and the factors, a weight
# then takes 4.8 bits on average.
LAST_SHARE = 0.073


@dataclass(frozen=True)
class Recipe:
    """How to quantize a graph's weights."""

    bits: int | None  # for the weights that are rounded; None leaves them floats
    activations: Activations | None = None
    keeps_integers: bool = False  # whether to look for weights that came quantized
    modules: Collection[str] | None = None  # the paths of the only modules to quantize


class _Stored(NamedTuple):
    weight: QuantizedWeight
    factors: Tensor | None  # [inputs], by which the matrix's columns have been divided


def quantize_weights(
    gm: fx.GraphModule, recipe: Recipe, advance: Callable[[int, int], None] = ignore_progress
) -> fx.GraphModule:
    def is_wanted(node: Node) -> bool:
        return recipe.modules is None or graphs.module_path(node) in recipe.modules

    storage = _Storage(gm, recipe.keeps_integers)
    layers = find_layers(gm)
    lookups = list(filter(is_wanted, find_token_lookups(gm)))
    precise = _precise_layers(layers)
    for number, layer in enumerate(layers):
        if is_wanted(layer.node):
            bits = 8 if recipe.bits and layer.node in precise else recipe.bits
            sizes = None if recipe.activations is None else recipe.activations[number]
            _quantize_matmul(gm, storage, layer, bits, sizes)
        advance(number + 1, len(layers))
    for node in lookups if recipe.bits else ():
        _quantize_lookup(gm, storage, node)
    for node in graphs.find(graphs.finish(gm), DEQUANTIZE_GROUPS):  # no layer's, as a router's
        with before(gm, node) as emit:
            node.replace_all_uses_with(emit.constant("dequantized", value_of(node)))
    return graphs.finish(gm)


def _precise_layers(layers: list[Projection]) -> set[Node]:
    """Return the layers that keep 8 bits: the LM head, and the last ones before it."""
    precise = {layer.node for layer in layers if is_head(layer)}
    inner = [layer for layer in layers if layer.node not in precise]
    counts = list(map(count_weights, inner))
    spare = LAST_SHARE * sum(counts)
    for layer, count in zip(reversed(inner), reversed(counts), strict=True):
        spare -= count
        if spare < 0 or not layer.owns_weight:  # a shared weight would be stored twice
            break
        precise.add(layer.node)
    return precise


class _Storage:
    """Quantizes each matrix once, however many nodes read it."""

    def __init__(self, gm: fx.GraphModule, keeps_integers: bool) -> None:
        self._keeps_integers = keeps_integers
        # Only a stored weight is known by its address. A computed matrix is freed at once, and the
        # next one may get the same address.
        self._lasting = {x.data_ptr() for x in gm.state_dict().values()}
        self._done: dict[object, _Stored | None] = {}

    def get(
        self, weight: Node, matrix: Tensor, bits: int | None, balanced: Balance | None = None
    ) -> _Stored | None:
        """Store ``matrix``, the value of ``weight``. Its first reader sets the balance."""
        key = matrix.data_ptr(), matrix.shape, matrix.stride(), bits
        if key not in self._done or matrix.data_ptr() not in self._lasting:
            self._done[key] = self._store(weight, matrix, bits, balanced)
        return self._done[key]

    def _store(
        self, weight: Node, matrix: Tensor, bits: int | None, balanced: Balance | None
    ) -> _Stored | None:
        if self._keeps_integers and (exact := exact_weights(weight, matrix)):
            return _Stored(_like(matrix, exact), factors=None)
        if bits is None:
            return None
        factors, importance = balanced or (None, None)
        each = [
            quantized_weights.quantize_matrix(one, bits, factors, importance)
            for one in matrix.reshape(-1, *matrix.shape[-2:])
        ]
        return _Stored(_like(matrix, each), None if factors is None else factors.to(matrix.dtype))


def _like(matrix: Tensor, each: list[QuantizedWeight]) -> QuantizedWeight:
    """Stack the experts' weights, if ``matrix`` is [experts, outputs, inputs]."""
    if matrix.ndim == 2:
        return each[0]
    return QuantizedWeight(*map(torch.stack, zip(*each, strict=True)))


def _quantize_matmul(
    gm: fx.GraphModule, storage: _Storage, layer: Projection, bits: int | None, sizes: Tensor | None
) -> None:
    matrix = matrix_of(layer)
    balanced = None
    if sizes is not None and bits is not None:
        balanced = balance(sizes, _columns(layer, matrix), bits)
    stored = storage.get(layer.weight, matrix, bits, balanced)
    if stored is None:
        return
    result = layer.node.meta.get("val")
    with before(gm, layer.node) as emit:
        # Not layer.x, which an earlier layer's node may have replaced.
        x = _with_factors(emit, source(layer.node), stored)
        operands = x, *_constants(emit, stored), matrix.shape[-2]
        if op(layer.node) == "expert_linear":
            experts = source(layer.node, 2)
            y = emit.shaped(result, quantized_weights.QUANTIZED_EXPERT_LINEAR, *operands, experts)
        else:
            y = emit.shaped(result, quantized_weights.QUANTIZED_LINEAR, *operands)
        if layer.bias is not None:
            y = emit.shaped(result, aten.add.Tensor, y, layer.bias)
    layer.node.replace_all_uses_with(y)


def _quantize_lookup(gm: fx.GraphModule, storage: _Storage, node: Node) -> None:
    table = value_of(source(node))
    stored = storage.get(source(node), table, bits=8)
    assert stored is not None
    with before(gm, node) as emit:
        operands = source(node, 1), *_constants(emit, stored), table.shape[1], table.dtype
        rows = emit.shaped(node.meta.get("val"), quantized_weights.QUANTIZED_EMBEDDING, *operands)
        rows = _with_factors(emit, rows, stored)  # which it has if it is tied to the head
    node.replace_all_uses_with(rows)


def _columns(layer: Projection, matrix: Tensor) -> Tensor:
    """Return each column's sum of squares. Ranks that split the outputs add theirs up.

    They then choose the factors that one process would.
    """
    columns = column_energy(matrix)
    sharding = facts(graphs.owner(layer.node)).sharding
    has_own_inputs = any(op(user) == "all_reduce" for user in layer.node.users)
    if sharding is None or has_own_inputs:
        return columns
    collectives = torch.ops._c10d_functional
    total = collectives.all_reduce(columns.to(matrix.device), "sum", sharding.group)
    return collectives.wait_tensor(total).cpu()


def _constants(emit: Emitter, stored: _Stored) -> list[Node]:
    return [emit.constant(name, x) for name, x in stored.weight._asdict().items()]


def _with_factors(emit: Emitter, x: Node, stored: _Stored) -> Node:
    if stored.factors is None:
        return x
    factors = emit.constant("factors", stored.factors)
    return emit.shaped(x.meta.get("val"), aten.mul.Tensor, x, factors)
