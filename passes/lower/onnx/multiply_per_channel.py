"""Replace each matmul with 8-bit blocks by a plain integer matmul, which a CPU runs twice as fast.

    x @ dequantize(blocks)     ->     MatMulInteger(quantize(x R), quantize(R^T W)) * scales

A plain integer matmul has one scale for each token and one for each output channel, where blocks
have one for every 32 inputs. A single large entry would then cost all others their precision. So
both operands are first turned by an orthogonal R, which spreads every entry over all inputs
(QuaRot; Ashkboos et al., arXiv 2404.00456). R is the Kronecker product of two small matrices.

This rounds the weights a second time, so it is done only if the user asks.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from .peepholes import add_before, add_weight, operand, unreshaped

INPUT_LEVELS = 127  # on either side of INPUT_ZERO
INPUT_ZERO = 128
WEIGHT_LEVELS = 255
AT_A_TIME = 2**19  # weights, so that they stay in the processor's cache
PASS_ON = frozenset({"Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"})


class PerChannel(NamedTuple):
    """A turned weight, as ``(levels - zeros) * scales``.

    The levels are unsigned: without VNNI, ONNX Runtime's kernel for signed ones can overflow.
    """

    levels: np.ndarray  # uint8 [inputs, outputs]
    zeros: np.ndarray  # uint8 [outputs]
    scales: np.ndarray  # float32 [outputs]


class MultiplyPerChannel:
    """A peephole for one graph. ``peepholes.py`` says what that is given and returns."""

    def __init__(self, graph: ir.Graph) -> None:
        self.from_data = _computed_from_data(graph)

    def __call__(self, node: ir.Node) -> ir.Value | None:
        blocks = operand(node, 1).producer() if node.op_type == "MatMul" else None
        if blocks is None or not _has_8_bit_blocks(blocks):
            return None

        def op(kind: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
            return add_before(node, kind, inputs, **attributes)[0]

        def stored(name: str, values: Any, dtype: DTypeLike = np.int64) -> ir.Value:
            return add_weight(node, name, np.asarray(values, dtype, order="C"))

        weight = _per_channel(blocks)
        levels, zeros, scales = (
            stored(f"{node.name}_{field}", array, array.dtype)
            for field, array in zip(weight._fields, weight, strict=True)
        )
        inputs = len(weight.levels)
        rows, columns = factors(inputs)
        x = op("Reshape", unreshaped(node), stored(f"grid_{inputs}", [-1, rows, columns]))
        x = op("MatMul", x, stored(f"turn_columns_{columns}", hartley(columns), np.float32))
        x = op("MatMul", stored(f"turn_rows_{rows}", hartley(rows).T, np.float32), x)
        x = op("Reshape", x, stored(f"flat_{inputs}", [-1, inputs]))

        # A row of zeros gives NaN here, and so any levels, but their scale is 0.
        largest = op("ReduceMax", op("Abs", x), stored("last_axis", [-1]))
        step = stored("input_step", 1 / INPUT_LEVELS, np.float32)
        zero = stored("input_zero", INPUT_ZERO, np.uint8)
        x = op("QuantizeLinear", op("Div", x, largest), step, zero)
        sums = op("Cast", op("MatMulInteger", x, levels, zero, zeros), to=int(ir.DataType.FLOAT))

        # ONNX Runtime makes one kernel of the second form. But it would take a bias into that
        # kernel too, and add it before the tokens' scales are applied.
        if self._may_get_bias(node.outputs[0]):
            result = op("Mul", op("Mul", sums, scales), largest)
        else:
            result = op("Mul", sums, op("Mul", largest, scales))
        self.from_data.add(result)
        return result

    def _may_get_bias(self, value: ir.Value) -> bool:
        """Tell whether a constant is added to a value, but for nodes that may be optimised away."""
        for user in value.consumers():
            if user.op_type == "Add" and not self.from_data.issuperset(user.inputs):
                return True
            if user.op_type in PASS_ON and self._may_get_bias(user.outputs[0]):
                return True
        return False


def factors(inputs: int) -> tuple[int, int]:
    """Arrange a token's inputs in rows and columns, about as many of each."""
    columns = math.gcd(inputs, 2 ** math.ceil(math.log2(inputs) / 2))
    return inputs // columns, columns


@functools.cache
def hartley(size: int) -> np.ndarray:
    """Return an orthogonal matrix with no large entry. Unlike Hadamard's, it exists for any size.

    Its rows have random signs, or a constant vector would become a single large entry.
    """
    angles = 2 * np.pi / size * np.outer(np.arange(size), np.arange(size))
    signs = np.random.default_rng(size).choice([-1, 1], (size, 1))
    return (signs * (np.cos(angles) + np.sin(angles)) / np.sqrt(size)).astype(np.float32)


def _has_8_bit_blocks(node: ir.Node) -> bool:
    """Tell whether a node makes float32 weights of signed 8-bit blocks along their inputs."""
    if node.op_type != "DequantizeLinear" or "block_size" not in node.attributes:
        return False
    types = [None if x is None or x.const_value is None else x.dtype for x in node.inputs]
    return types == [ir.DataType.INT8, ir.DataType.FLOAT] and node.attributes["axis"].value == 0


def _array(node: ir.Node, number: int) -> np.ndarray:
    tensor = operand(node, number).const_value
    assert tensor is not None
    return tensor.numpy()


def _per_channel(blocks: ir.Node) -> PerChannel:
    """Turn and quantize the weight that ``blocks`` makes. Its scales include the inputs' step."""
    old_levels = _array(blocks, 0)
    old_scales = _array(blocks, 1)
    block = blocks.attributes["block_size"].as_int()
    inputs, outputs = old_levels.shape
    rows, columns = factors(inputs)
    new = PerChannel(
        levels=np.empty((inputs, outputs), np.uint8),
        zeros=np.empty(outputs, np.uint8),
        scales=np.empty(outputs, np.float32),
    )
    count = max(AT_A_TIME // inputs, 1)
    for first in range(0, outputs, count):
        some = slice(first, first + count)
        weight = old_levels[:, some] * old_scales[:, some].repeat(block, 0)[:inputs]
        weight = hartley(columns).T @ weight.reshape(rows, columns, -1)
        weight = (hartley(rows).T @ weight.reshape(rows, -1)).reshape(inputs, -1)
        lowest = weight.min(0, initial=0)
        scales = (weight.max(0, initial=0) - lowest) / WEIGHT_LEVELS
        divisors = np.where(scales == 0, 1, scales)
        zeros = np.rint(-lowest / divisors)
        new.levels[:, some] = (np.rint(weight / divisors) + zeros).clip(0, WEIGHT_LEVELS)
        new.zeros[some] = zeros
        new.scales[some] = scales / INPUT_LEVELS
    return new


def _computed_from_data(graph: ir.Graph) -> set[ir.Value | None]:
    """Return the values that no optimiser can fold, since they depend on the inputs' contents."""
    values: set[ir.Value | None] = {x for x in graph.inputs if not x.is_initializer()}
    for node in graph:  # which are in topological order
        if node.op_type not in ("Shape", "Size") and not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values
