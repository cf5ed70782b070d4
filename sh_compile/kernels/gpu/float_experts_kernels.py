"""The Triton kernel for unquantized experts. ``VARIANT`` is a ``float_experts.Variant``."""

import triton
import triton.language as tl


@triton.jit
def multiply_by_float_expert(
    x: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Compute some outputs for a share of expert e's rows, ``order[bounds[e]:bounds[e + 1]]``.

    An expert that no row has chosen is not read.
    """
    INPUTS: tl.constexpr = VARIANT.inputs
    ROW_TILE: tl.constexpr = VARIANT.row_tile
    expert = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * VARIANT.output_tile + tl.arange(0, VARIANT.output_tile)
    is_output = (output < VARIANT.outputs)[:, None]
    weights += expert * EXPERT_STRIDE + output.to(tl.int64)[:, None] * OUTPUT_STRIDE

    start = tl.load(bounds + expert) + tl.program_id(2) * ROW_TILE
    end = tl.load(bounds + expert + 1)
    for first_row in range(start, end, tl.num_programs(2) * ROW_TILE):
        index = first_row + tl.arange(0, ROW_TILE)
        is_row = (index < end)[None, :]
        row = tl.load(order + index, index < end, 0)[None, :]
        # [outputs, rows]: a tensor core takes more rows of its left operand than columns.
        total = tl.zeros([VARIANT.output_tile, ROW_TILE], tl.float32)
        for first_input in range(0, INPUTS, VARIANT.input_tile):
            column = first_input + tl.arange(0, VARIANT.input_tile)
            is_input = column < INPUTS
            some = tl.load(x + row * INPUTS + column[:, None], is_row & is_input[:, None], 0.0)
            offsets = column.to(tl.int64)[None, :] * INPUT_STRIDE
            tile = tl.load(weights + offsets, is_output & is_input[None, :], 0.0)
            total = tl.dot(tile, some, total, input_precision="ieee")
        results = y + row * VARIANT.outputs + output[:, None]
        tl.store(results, total.to(y.dtype.element_ty), is_output & is_row)
