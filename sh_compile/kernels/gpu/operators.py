"""The operators that have a Triton kernel.

Each has a body in plain ATen, which runs on other devices, and on a GPU whose kernel has not passed
its check. Inductor calls an operator as it is, and a CUDA graph captures the launches inside.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...layout import RECENT
from ...ops.experts import grouped_linear
from ...ops.quantized_weights import (
    BLOCK,
    PANEL,
    SCALE_TYPES,
    QuantizedWeight,
    linear_like,
    quantized_expert_linear,
    quantized_linear,
)
from ..lowerings import EXPERTS_BY_KERNEL, experts_by_kernel, linear_by_kernel
from ..operands import AttentionOperands, attend_in_aten, attend_rotated
from ..operators import FUSED_ATTENTION, NATIVE_LINEAR, declare
from . import attention, float_experts, linear, trials
from .check import passes_check
from .launching import ceil_div
from .score_function import specs_of

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def attend_on_gpu(given: AttentionOperands) -> tuple[Tensor, Tensor, Tensor]:
    """Run the attention kernels if this variant of them has passed its check, or else ATen."""
    if given.rotated:  # in a folder that was saved from a CPU
        return attend_rotated(attend_on_gpu, given)
    _check_shapes(given)
    variant = attention.Variant.of(given)
    trial = functools.partial(trials.try_attention, given, variant)
    # Triton compiles anew for each set of types, and for each operand that is left out.
    types = tuple(_type_of(x) for x in tree_leaves(given) if x is None or isinstance(x, Tensor))
    compiled_for = (given.query.device, variant, types, given.score, specs_of(given.tables))
    with torch.cuda.device(given.query.device):
        if given.query.numel() and passes_check("attention", compiled_for, trial):
            split_blocks = attention.blocks_of_a_split(given, variant)
            return attention.attend_in_triton(given, variant, split_blocks)
    return attend_in_aten(given)


def linear_on_gpu(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Multiply by a quantized weight as it is stored, if the kernel has passed its check."""
    rows = x.reshape(-1, x.shape[-1])
    weight = QuantizedWeight(packed, scales)
    _check_weight(rows, weight, outputs)
    variant = linear.Variant.of(rows, weight, outputs)
    trial = functools.partial(trials.try_linear, rows, weight, variant)
    compiled_for = (x.device, variant, x.dtype, scales.dtype, "dense")
    with torch.cuda.device(x.device):
        if _suits_kernel(rows) and passes_check("quantized weights", compiled_for, trial):
            return linear.linear_in_triton(rows, weight, variant).reshape(*x.shape[:-1], outputs)
    return quantized_linear(x, packed, scales, outputs)


def expert_linear_on_gpu(
    rows: Tensor, packed: Tensor, scales: Tensor, outputs: int, experts: Tensor
) -> Tensor:
    """Multiply each row by its expert's quantized weight, without waiting for the GPU."""
    weight = QuantizedWeight(packed, scales)
    _check_weight(rows, weight, outputs)
    _require(experts.shape == rows.shape[:1], "experts")
    variant = linear.Variant.of(rows, weight, outputs)
    trial = functools.partial(trials.try_expert_linear, rows, weight, variant)
    compiled_for = (rows.device, variant, rows.dtype, scales.dtype, "experts")
    with torch.cuda.device(rows.device):
        if _suits_kernel(rows) and passes_check("quantized experts", compiled_for, trial):
            return linear.expert_linear_in_triton(rows, weight, experts, variant)
    return quantized_expert_linear(rows, packed, scales, outputs, experts)


def float_experts_on_gpu(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Multiply each row by its expert's unquantized weight, without waiting for the GPU."""
    _require(weights.ndim == 3 and rows.shape == (*experts.shape, weights.shape[1]), "rows")
    _require(experts.ndim == 1 and weights.dtype == rows.dtype, "weights")
    variant = float_experts.Variant.of(rows, weights)
    trial = functools.partial(trials.try_float_experts, weights, variant)
    compiled_for = (rows.device, variant, rows.dtype)
    with torch.cuda.device(rows.device):
        if _suits_kernel(rows) and passes_check("experts", compiled_for, trial):
            return float_experts.float_experts_in_triton(rows, weights, experts, variant)
    return grouped_linear(rows, weights, experts)


def _suits_kernel(rows: Tensor) -> bool:
    return rows.dtype in FLOATS and len(rows) > 0


def _type_of(x: Tensor | None) -> Hashable:
    return None if x is None else x.dtype


def _check_shapes(given: AttentionOperands) -> None:
    """Raise unless the operands' shapes agree.

    A kernel checks no bounds, and a graph that was read from disk may be damaged.
    """
    rows, tokens = given.query_positions.shape
    heads = given.keys[0].shape[1]
    _, query_heads, width = given.query.shape
    slots = sum(keys.shape[2] for keys in given.keys)
    _require(given.bits in (None, 8, 4), "bits")
    _require(len(given.query) == rows * tokens and query_heads % heads == 0, "query")
    _require(given.key_positions.shape in ((rows, heads, slots), (rows, 1, slots)), "key_positions")
    for run, (keys, values) in enumerate(zip(given.keys, given.values, strict=True)):
        run_shape = (rows, heads, keys.shape[2])
        packing = 2 if given.bits == 4 else 1
        _require(keys.shape == (*run_shape, width / packing), "keys")
        _require(values.shape == (*run_shape, given.value_width // packing), "values")
        if given.bits:
            _require(given.key_scales[run].shape == (*run_shape, 1), "key_scales")
            _require(given.value_scales[run].shape == (*run_shape, 1), "value_scales")
    if given.bias is not None:
        _require(given.bias.shape == (rows, heads, slots), "bias")
    if given.residuals is not None:
        _require(given.residuals.shape == (rows, heads, RECENT + tokens, width), "residuals")
    if given.outliers is not None:
        count = given.outliers.shape[3]
        _require(given.outliers.shape == (rows, heads, slots, count), "outliers")
        _require(given.basis is not None and given.basis.shape == (heads, count, width), "basis")
    if given.tally is not None:
        counters = given.tally.shape[3]
        _require(len(given.keys) == 1 and given.tally.shape[:3] == (rows, heads, slots), "tally")
        has_weights = given.weights is not None and given.weights.shape == (rows, counters, tokens)
        _require(has_weights, "weights")
        _require(given.fade is None or given.fade.numel() == rows, "fade")


def _check_weight(rows: Tensor, weight: QuantizedWeight, outputs: int) -> None:
    panels = ceil_div(outputs, PANEL)
    blocks = ceil_div(rows.shape[1], BLOCK)
    experts = weight.packed.shape[:-5]
    fits = weight.packed.shape[-5:] in [(panels, blocks, bits, PANEL, 4) for bits in (8, 4)]
    _require(fits and weight.packed.dtype == torch.uint8, "packed")
    fits = weight.scales.shape == (*experts, panels, blocks, PANEL)
    _require(fits and weight.scales.dtype in SCALE_TYPES.values(), "scales")


def _require(fits: bool, operand: str) -> None:
    if not fits:
        raise RuntimeError(f"the operand {operand} has the wrong type or shape")


# On a CPU, a folder that was saved from a GPU gets the C++ kernel for its weights.
TRITON_LINEAR = declare("triton_linear", linear_by_kernel, linear_like)
TRITON_EXPERT_LINEAR = declare("triton_expert_linear", experts_by_kernel, linear_like)
TRITON_FLOAT_EXPERTS = declare(
    "triton_float_experts",
    body=grouped_linear,
    fake=lambda rows, weights, _: rows.new_empty(rows.shape[0], weights.shape[2]),
)

_ON_GPU: dict[Any, Callable[..., Any]] = {
    FUSED_ATTENTION: lambda *args: attend_on_gpu(AttentionOperands.of(*args)),
    TRITON_LINEAR: linear_on_gpu,
    TRITON_EXPERT_LINEAR: expert_linear_on_gpu,
    TRITON_FLOAT_EXPERTS: float_experts_on_gpu,
    NATIVE_LINEAR: linear_on_gpu,
    EXPERTS_BY_KERNEL: expert_linear_on_gpu,
}
for _operator, _implementation in _ON_GPU.items():
    torch.library.register_kernel(_operator, "cuda", _implementation)
