"""Chooses the tiles of the Triton kernel for unquantized experts, and launches it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .launching import ceil_div, compiler_options, dense, power_of_two

ENOUGH_PROGRAMS = 512  # to keep a GPU busy


@dataclass(frozen=True)
class Variant:
    """The constants that the kernel is compiled for."""

    inputs: int
    outputs: int
    strides: tuple[int, ...]  # of the weights, which are read as they lie and never copied
    is_aligned: bool  # whether the weights start at a multiple of 16 bytes
    row_tile: int
    output_tile: int
    input_tile: int

    @classmethod
    def of(cls, x: Tensor, weights: Tensor) -> Self:
        """Choose the tiles for ``x`` [rows, inputs] and ``weights`` [experts, inputs, outputs]."""
        count, inputs, outputs = weights.shape
        # For a few rows memory sets the pace, and narrow tiles put more of the GPU to work on it.
        is_few = len(x) <= 16 * count
        longest = 32 if x.dtype == torch.float32 else 128 if is_few else 64
        return cls(
            inputs=inputs,
            outputs=outputs,
            strides=tuple(weights.stride()),
            is_aligned=weights.data_ptr() % 16 == 0,
            row_tile=16 if is_few else 64,
            output_tile=64,
            input_tile=power_of_two(inputs, 16, longest),
        )


def float_experts_in_triton(
    x: Tensor, weights: Tensor, experts: Tensor, variant: Variant
) -> Tensor:
    """Multiply each row by its expert's matrix. The CPU never learns which were chosen."""
    from . import float_experts_kernels

    count = len(weights)
    chosen, order = experts.long().sort()
    bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device), out_int32=True)
    y = x.new_zeros(len(x), variant.outputs)  # a row without an expert stays zero
    output_tiles = ceil_div(variant.outputs, variant.output_tile)
    # With few experts and outputs, several programs share each expert's rows.
    row_tiles = ceil_div(len(x), count * variant.row_tile)
    shares = min(ceil_div(ENOUGH_PROGRAMS, count * output_tiles), row_tiles)
    float_experts_kernels.multiply_by_float_expert[count, output_tiles, shares](
        x=dense(x),
        weights=weights,
        y=y,
        order=order,
        bounds=bounds,
        EXPERT_STRIDE=variant.strides[0],
        INPUT_STRIDE=variant.strides[1],
        OUTPUT_STRIDE=variant.strides[2],
        VARIANT=variant,
        **compiler_options(stages=3),
    )
    return y
