"""Kernels for matmuls with quantized weights: torch's own beside ours. See docs/weights.md.

python benchmarks/matmuls.py
"""

from collections.abc import Callable

import torch
from limits import best_seconds
from torch import Tensor

from sh_compile.backends.torch.kernels import load_kernels
from sh_compile.kernels import linear_by_kernel
from sh_compile.ops.quantized_weights import quantize_matrix

SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)]  # of a layer of SmolLM2-135M
LAYERS = 30
Matmul = Callable[[Tensor], Tensor]


def quantize_per_channel(weight: Tensor) -> tuple[Tensor, Tensor]:
    scales = weight.abs().amax(1) / 127
    return (weight / scales[:, None]).round().to(torch.int8), scales


def int8pack(weight: Tensor) -> Matmul:
    packed, scales = quantize_per_channel(weight)
    scales = scales.bfloat16()
    return lambda x: torch._weight_int8pack_mm(x.bfloat16(), packed, scales)


def onednn_qlinear(weight: Tensor) -> Matmul:
    """Return oneDNN's int8 matmul, which takes one scale for all of its input."""
    levels, scales = quantize_per_channel(weight)
    packed = torch.ops.onednn.qlinear_prepack(levels, None)
    zeros = torch.zeros(len(levels)).long()

    def matmul(x: Tensor) -> Tensor:
        step = float(x.abs().max()) / 127
        return torch.ops.onednn.qlinear_pointwise(
            (x / step + 128.5).to(torch.uint8),
            step,
            128,  # the input's zero point
            packed,
            scales,
            zeros,
            None,  # no bias
            1.0,  # the output's scale
            0,  # and its zero point
            torch.float32,
            "none",  # no fused activation, and so no arguments or algorithm for one
            [],
            "",
        )

    return matmul


def ours(weight: Tensor, bits: int = 8) -> Matmul:
    stored = quantize_matrix(weight, bits)
    outputs = len(weight)
    return lambda x: linear_by_kernel(x, *stored, outputs)


def ours_in_4_bits(weight: Tensor) -> Matmul:
    return ours(weight, bits=4)


def milliseconds(matmuls: list[Matmul], rows: int) -> float:
    inputs = [torch.randn(rows, width) for _, width in SHAPES] * LAYERS
    return 1000 * best_seconds(lambda: [f(x) for f, x in zip(matmuls, inputs, strict=True)][-1])


if __name__ == "__main__":
    load_kernels()
    for kind in (int8pack, onednn_qlinear, ours, ours_in_4_bits):
        matmuls = [kind(torch.randn(shape)) for shape in SHAPES * LAYERS]
        times = (f"{rows} rows {milliseconds(matmuls, rows):.1f} ms" for rows in (1, 4, 128))
        print(f"{kind.__name__}: {', '.join(times)}")
