"""ONNX rules for quantized weights. Stored graphs name their operators ``rounded_...``.

ONNX Runtime makes one integer matmul of a blocked DequantizeLinear and the MatMul that reads it,
but only if nothing stands between them and nothing else reads the DequantizeLinear. So weights are
stored as [inputs, outputs], and even a tied embedding has a table of its own. A run touches few of
that table's pages.
"""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from .....ops.quantized_weights import BLOCK, PANEL, bits_of, by_output
from .layers import by_expert
from .translator import Translator, rule

BLOCKED_OPSET = 21
BLOCKED_IR_VERSION = 10
LEVELS = {8: ir.DataType.INT8, 4: ir.DataType.INT4}


@rule("rounded_linear")
def _(t: Translator, out: Tensor, x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Any:
    rows = t.builder.reshape(t.of(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    result = t("MatMul", rows, _matrix(t, x, packed, scales, outputs))
    return result if x.ndim == 2 else t.shaped(result, out)


@rule("rounded_expert_linear")
def _(
    t: Translator, out: Tensor, x: Tensor, packed: Tensor, scales: Tensor, outputs: int, chosen: Any
) -> Any:
    matrices = [_matrix(t, x, *own, outputs) for own in zip(packed, scales, strict=True)]
    return by_expert(t, x, matrices, chosen)


@rule("rounded_embedding")
def _(t: Translator, out: Tensor, ids: Tensor, packed: Tensor, scales: Tensor, *_: Any) -> Any:
    rows = PANEL * len(packed)
    blocks = packed.shape[1]
    later = t.builder.later_weight
    levels = later(lambda: by_output(packed, scales)[0], LEVELS[8], [rows, blocks, BLOCK])
    steps = later(lambda: by_output(packed, scales)[1], ir.DataType.FLOAT, [rows, blocks, 1])
    embeddings = t("Mul", t.of(t("Gather", levels, ids), torch.float32), t("Gather", steps, ids))
    embeddings = t.builder.reshape(embeddings, [*ids.shape, blocks * BLOCK])
    if out.shape[-1] % BLOCK:
        embeddings = t.slice(embeddings, -1, 0, out.shape[-1])
    return t.of(embeddings, out.dtype)


def _matrix(t: Translator, x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> ir.Value:
    t.builder.graph.opset_imports[""] = BLOCKED_OPSET
    t.builder.model.ir_version = BLOCKED_IR_VERSION
    inputs = int(x.shape[-1])
    later = t.builder.later_weight

    def levels() -> Tensor:
        return by_output(packed, scales)[0].flatten(1)[:outputs, :inputs].T

    def steps() -> Tensor:
        return by_output(packed, scales)[1][:outputs].T

    return t(
        "DequantizeLinear",
        later(levels, LEVELS[bits_of(packed)], [inputs, outputs]),
        later(steps, from_torch_dtype(x.dtype), [packed.shape[1], outputs]),
        axis=0,
        block_size=BLOCK,
    )
