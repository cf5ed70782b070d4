"""The Triton kernels that multiply by weights as ``ops/quantized_weights.py`` stores them.

A tile of weights is dequantized in registers, to the same numbers as in the ATen lowering. The
inputs are not quantized. ``VARIANT`` is a ``linear.Variant``.
"""

import triton
import triton.language as tl

from ...ops import quantized_weights

BLOCK = tl.constexpr(quantized_weights.BLOCK)
PANEL = tl.constexpr(quantized_weights.PANEL)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """Compute one tile of ``y = x @ weight.T``."""
    row = tl.program_id(0) * VARIANT.row_tile + tl.arange(0, VARIANT.row_tile)
    _multiply_rows(x, packed, scales, y, row.to(tl.int64), row < rows, VARIANT)


@triton.jit
def multiply_by_expert(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """Compute some outputs of one expert's rows, which are ``order[bounds[e]:bounds[e + 1]]``."""
    PANELS: tl.constexpr = (VARIANT.outputs + PANEL - 1) // PANEL
    BLOCKS: tl.constexpr = (VARIANT.inputs + BLOCK - 1) // BLOCK
    expert = tl.program_id(0).to(tl.int64)
    scales += expert * (PANELS * BLOCKS * PANEL)
    packed += expert * (PANELS * BLOCKS * PANEL) * (VARIANT.bits * 4)
    end = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, VARIANT.row_tile):
        index = first + tl.arange(0, VARIANT.row_tile)
        row = tl.load(order + index, index < end, 0)
        _multiply_rows(x, packed, scales, y, row, index < end, VARIANT)


@triton.jit
def _multiply_rows(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    y: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    VARIANT: tl.constexpr,
) -> None:
    """Compute a tile of ``y``. The weights go on the left, the longer side of a tensor core."""
    INPUTS: tl.constexpr = VARIANT.inputs
    output = tl.program_id(1) * VARIANT.output_tile + tl.arange(0, VARIANT.output_tile)
    total = tl.zeros([output.shape[0], row.shape[0]], tl.float32)
    for first in range(0, INPUTS, VARIANT.input_tile):
        column = first + tl.arange(0, VARIANT.input_tile)
        exists = is_row[:, None] & (column < INPUTS)[None, :]
        some = tl.load(x + row[:, None] * INPUTS + column[None, :], exists, 0.0)
        weights = _load_weights(packed, scales, output, first // BLOCK, VARIANT)
        total = tl.dot(weights.to(some.dtype), tl.trans(some), total, input_precision="ieee")
    is_result = (output < VARIANT.outputs)[:, None] & is_row[None, :]
    results = y + row[None, :] * VARIANT.outputs + output[:, None]
    tl.store(results, total.to(y.dtype.element_ty), is_result)


@triton.jit
def _load_weights(
    packed: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    first_block: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """Load float32 weights [outputs, inputs]. A 32-bit word has four bytes of one output."""
    BITS: tl.constexpr = VARIANT.bits
    BLOCKS: tl.constexpr = (VARIANT.inputs + BLOCK - 1) // BLOCK
    block = first_block + tl.arange(0, VARIANT.input_tile // BLOCK)
    # [outputs, blocks]. Past the matrix's end the last is read again, and has no effect.
    panel = tl.minimum(output // PANEL, (VARIANT.outputs - 1) // PANEL).to(tl.int64)
    cell = panel[:, None] * BLOCKS + tl.minimum(block, BLOCKS - 1)[None, :]
    lane = (output % PANEL)[:, None]
    stored = tl.load(scales + cell * PANEL + lane)
    if stored.dtype == tl.uint16:
        scale = stored.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        scale = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)  # from bfloat16's bits

    # [outputs, blocks, words], then [outputs, blocks, halves of a block, words, bytes]
    word = tl.arange(0, BITS)[None, None, :]
    offsets = (cell[:, :, None] * BITS + word) * PANEL + lane[:, :, None]
    words = tl.load(packed.to(tl.pointer_type(tl.uint32)) + offsets)
    shifts = tl.arange(0, 8 // BITS)[:, None, None] * 4 + tl.arange(0, 4)[None, None, :] * 8
    fields = (words[:, :, None, :, None] >> shifts.to(tl.uint32)) & (2**BITS - 1)
    # Converting an integer is slow on a GPU. These bits are those of the float 2^23 + field.
    levels = (fields | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + 2 ** (BITS - 1))
    weights = levels * scale[:, :, None, None, None]
    return tl.reshape(weights, [output.shape[0], block.shape[0] * BLOCK])
