"""ONNX rules for matmuls, norms and convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .....ops.experts import NOBODY
from .....ops.matmul import BY_GROUP
from .translator import Translator, rule


@rule("matmul", "bmm", "mm")
def _(t: Translator, out: Tensor, a: Tensor, b: Tensor, *_: Any) -> Any:
    """Cast the operands, since on CUDA a model may ask for a result of a wider type."""
    return t("MatMul", t.of(a, out.dtype), t.of(b, out.dtype))


@rule("baddbmm")
def _(t: Translator, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    return t("Add", t("MatMul", a, b), bias) if beta == alpha == 1 else NotImplemented


@rule("einsum")
def _(t: Translator, out: Tensor, equation: str, operands: Sequence[Tensor], _: Any) -> Any:
    if equation != BY_GROUP:
        return NotImplemented
    x, matrices = operands
    rows, heads, group, tokens, width = x.shape
    if group > 4:
        stacked = t.builder.reshape(t.of(x), [rows, heads, group * tokens, width])
        return t.shaped(t("MatMul", stacked, matrices), out)
    # ONNX Runtime streams a matrix past one row but copies it for several, so broadcast a few.
    return t("MatMul", x, t("Unsqueeze", matrices, t.sizes([2])))


@rule("linear")
def _(t: Translator, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    # Gemm reads a weight as it is stored. MatMul would need a transposed copy of a tied one.
    rows = t.builder.reshape(t.of(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    result = t("Gemm", rows, weight, *([] if bias is None else [bias]), transB=1)
    return result if x.ndim == 2 else t.shaped(result, out)


@rule("linear_by_expert")
def _(t: Translator, out: Tensor, x: Tensor, weights: Sequence[Tensor], experts: Tensor) -> Any:
    return by_expert(t, x, list(map(t.of, weights)), experts)


def by_expert(t: Translator, x: Tensor, weights: Sequence[ir.Value], experts: Tensor) -> Any:
    """Multiply each row by its expert's weight. The rows are sorted by expert, and split.

    An expert that gets no rows has an empty matmul, which reads no weight.
    """
    if len(weights) == 1:
        return _by_one_expert(t, x, weights[0], experts)
    chosen = t("Mod", t.of(experts, torch.int64), t.of(len(weights)))
    _, order = t("TopK", chosen, t.sizes(experts.shape), outputs=2, largest=0)
    is_its = t("Equal", chosen, t.constant([[number] for number in range(len(weights))]))
    counts = t("ReduceSum", t.of(is_its, torch.int64), t.sizes([1]), keepdims=0)
    parts = tree_leaves(t("Split", t("Gather", x, order), counts, outputs=len(weights)))
    results = [t("MatMul", *pair) for pair in zip(parts, weights, strict=True)]
    back = t("ScatterElements", order, order, t.builder.range(0, x.shape[0], 1, torch.int64))
    return t("Gather", t("Concat", *results, axis=0), back)


def _by_one_expert(t: Translator, x: Tensor, weight: ir.Value, experts: Tensor) -> Any:
    """Multiply the rows that chose the only expert, and give all other rows zeros."""
    is_its = t("Less", t.of(experts, torch.int64), t.of(NOBODY))
    rows = t("Squeeze", t("NonZero", is_its), t.sizes([0]))
    results = t("Pad", t("MatMul", t("Gather", x, rows), weight), t.sizes([1, 0, 0, 0]))
    # `results` now starts with a row of zeros, which the rows without an expert gather.
    counted = t.of(is_its, torch.int64)
    return t("Gather", results, t("Mul", t("CumSum", counted, t.of(0)), counted))


@rule("addmm")
def _(t: Translator, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    return t("Gemm", a, b, bias, alpha=float(alpha), beta=float(beta))


def _gain(t: Translator, x: Tensor, shape: Sequence[int], weight: Tensor | None) -> Any:
    return t.of(torch.ones(shape, dtype=x.dtype) if weight is None else weight, x.dtype)


@rule("layer_norm")
def _(
    t: Translator, out: Tensor, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, _: Any
) -> Any:
    terms = [_gain(t, x, shape, weight), *([] if bias is None else [t.of(bias, x.dtype)])]
    return t("LayerNormalization", x, *terms, axis=-len(shape), epsilon=eps)


@rule("rms_norm")
def _(t: Translator, out: Tensor, x: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    """Emit the pattern of nodes that ONNX Runtime fuses into one RMS norm."""
    n = functools.partial(t.of, dtype=torch.float32)
    mean = t("ReduceMean", t("Pow", n(x), n(2)), t.sizes(range(-len(shape), 0)))
    root = t("Sqrt", t("Add", mean, n(torch.finfo(torch.float32).eps if eps is None else eps)))
    return t("Mul", t.of(t("Div", n(x), root), out.dtype), _gain(t, x, shape, weight))


@rule("conv1d")
def _(t: Translator, out: Tensor, x: Tensor, weight: Tensor, bias: Any, *how: Any) -> Any:
    strides, pads, dilations, groups = how
    if isinstance(pads, str):
        return NotImplemented
    inputs = [x, weight, *([] if bias is None else [bias])]
    named = {"strides": strides, "pads": [*pads, *pads], "dilations": dilations, "group": groups}
    return t("Conv", *inputs, **named)
