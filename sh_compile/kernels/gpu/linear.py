"""Chooses the tiles of the Triton kernels for quantized weights, and launches them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...ops.quantized_weights import BLOCK, QuantizedWeight, bits_of
from .launching import ceil_div, compiler_options, dense, power_of_two


@dataclass(frozen=True)
class Variant:
    """The constants that the kernels are compiled for."""

    inputs: int
    outputs: int
    bits: int
    row_tile: int
    output_tile: int
    input_tile: int
    warps: int
    stages: int

    @classmethod
    def of(cls, x: Tensor, weight: QuantizedWeight, outputs: int) -> Self:
        """Choose the tiles for ``x`` [rows, inputs], whose rows any experts share among them."""
        rows, inputs = x.shape
        experts = len(weight.packed) if weight.packed.ndim == 6 else 1  # one matrix has 5
        # For a few rows memory sets the pace, and narrow tiles put more of the GPU to work on it.
        is_few = rows <= 16 * experts
        is_float32 = x.dtype == torch.float32
        longest = 32 if is_float32 else 256 if is_few else 64
        return cls(
            inputs=inputs,
            outputs=outputs,
            bits=bits_of(weight.packed),
            row_tile=16 if is_few else 64,
            output_tile=32 if is_few or is_float32 else 64,
            input_tile=power_of_two(inputs, BLOCK, longest),
            warps=4,
            stages=3,
        )


def linear_in_triton(x: Tensor, weight: QuantizedWeight, variant: Variant) -> Tensor:
    """Launch the kernel for ``x`` [rows, inputs] on the current stream."""
    from . import linear_kernels

    y = x.new_empty(len(x), variant.outputs)
    grid = ceil_div(len(x), variant.row_tile), ceil_div(variant.outputs, variant.output_tile)
    linear_kernels.multiply[grid](
        x=dense(x),
        packed=dense(weight.packed),
        scales=dense(weight.scales),
        y=y,
        rows=len(x),
        VARIANT=variant,
        **compiler_options(variant.warps, variant.stages),
    )
    return y


def expert_linear_in_triton(
    x: Tensor, weight: QuantizedWeight, experts: Tensor, variant: Variant
) -> Tensor:
    """Multiply each row by its expert's matrix. The GPU groups the rows, so nothing waits."""
    from . import linear_kernels

    count = len(weight.packed)
    chosen, order = experts.long().sort()
    bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device), out_int32=True)
    y = x.new_zeros(len(x), variant.outputs)  # a row without an expert stays zero
    linear_kernels.multiply_by_expert[count, ceil_div(variant.outputs, variant.output_tile)](
        x=dense(x),
        packed=dense(weight.packed),
        scales=dense(weight.scales),
        y=y,
        order=order,
        bounds=bounds,
        VARIANT=variant,
        **compiler_options(variant.warps, variant.stages),
    )
    return y
