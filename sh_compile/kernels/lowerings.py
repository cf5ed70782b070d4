"""Lowers our nodes to the C++ kernels, which take float32 matrices. float64 is left to ATen."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import as_node, quantize
from ..ops.experts import by_expert
from ..ops.matmul import linear_by_onednn
from ..ops.quantized_weights import linear_like, quantized_linear
from .operators import NATIVE_ENCODE, NATIVE_LINEAR, NATIVE_ROTATE, NATIVE_STREAMED, declare

MOST_LANES = 16  # floats in the widest SIMD vector (AVX-512)
MOST_STREAMED_ROWS = 16  # for more, it pays to copy the weight into the layout that BLAS likes


def linear_by_kernel(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Multiply by a quantized weight in the C++ kernel."""
    if x.dtype == torch.float64:
        return quantized_linear(x, packed, scales, outputs)
    y = NATIVE_LINEAR(x.reshape(-1, x.shape[-1]).float(), packed, scales, outputs)
    return y.reshape(*x.shape[:-1], outputs).to(x.dtype)


def linear_streamed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``linear`` in the matmul variant for a few rows and a dense float32 weight."""
    y = NATIVE_STREAMED(x.reshape(-1, x.shape[-1]), weight).reshape(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def linear_by_rows(x: Tensor, weight: Tensor, bias: Tensor | None, onednn: int) -> Tensor:
    """Compute ``linear`` streamed for a few rows, and else by oneDNN or BLAS.

    The choice is made as the step runs, so the code for prompts also serves a draft's few tokens.
    """
    y = LINEAR_BY_ROWS(x, weight, bool(onednn))
    return y if bias is None else y + bias


def _linear_by_rows(x: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    if x.numel() <= MOST_STREAMED_ROWS * x.shape[-1]:
        return linear_streamed(x, weight, None)
    return linear_by_onednn(x, weight, None) if onednn else torch.nn.functional.linear(x, weight)


LINEAR_BY_ROWS = declare(
    "linear_by_rows", _linear_by_rows, lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight))
)


def experts_by_kernel(
    rows: Tensor, packed: Tensor, scales: Tensor, outputs: int, experts: Tensor
) -> Tensor:
    """Multiply each row by its expert's quantized weight in the C++ kernel."""

    def matmul(x: Tensor, expert: int) -> Tensor:
        return linear_by_kernel(x, packed[expert], scales[expert], outputs)

    return by_expert(rows, experts, matmul, count=len(packed), outputs=outputs)


EXPERTS_BY_KERNEL = as_node("experts_by_kernel", experts_by_kernel, linear_like)


def rotate_by_kernel(vectors: Tensor, matrix: Tensor) -> Tensor:
    """Compute ``quantize.rotate`` in the C++ kernel, if the width fills whole SIMD vectors."""
    if matrix.dtype == torch.float64 or len(matrix) % MOST_LANES:
        return quantize.rotate(vectors, matrix)
    return NATIVE_ROTATE(vectors.flatten(0, -2).float(), matrix).reshape(vectors.shape)


def encode_by_kernel(parts: Sequence[Tensor], bits: int) -> tuple[Tensor, ...]:
    """Compute ``quantize.encode_together`` in the C++ kernel."""
    is_float32 = parts[0].dtype == torch.float32
    return quantize.encode_together(parts, bits, encode_vectors if is_float32 else quantize.encode)


def encode_vectors(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Compute ``quantize.encode`` of float32 vectors in the C++ kernel."""
    flat = NATIVE_ENCODE(vectors.flatten(0, -2), bits)
    packed, scales = (x.unflatten(0, vectors.shape[:-1]) for x in flat)
    return packed, quantize.as_stored(scales)
