"""Small random problems on which a variant of a Triton kernel must give ATen's results.

A trial has the types, widths and options of the real operands, so it runs the same compiled code.
Its sizes leave a tile and a block partly filled. The reference runs on the CPU, in float64.
"""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...layout import RECENT
from ...ops import quantize
from ...ops.experts import NOBODY
from ...ops.quantized_weights import PANEL, QuantizedWeight, quantized_linear
from ..operands import AttentionOperands, attend_in_aten
from . import attention, float_experts, linear
from .launching import ceil_div

Nested = TypeVar("Nested")

ROWS = 2
SPLIT_BLOCKS = 2


class MismatchError(RuntimeError):
    """A kernel's results are not ATen's."""


def try_attention(like: AttentionOperands, variant: attention.Variant) -> None:
    given = _attention_operands(like, variant)
    ours = attention.attend_in_triton(_on(like.query.device, given), variant, SPLIT_BLOCKS)
    expected = attend_in_aten(tree_map_only(Tensor, _precise, given)._replace(tables=given.tables))
    _compare("output", ours.output, expected.output, _tolerance(given.values[0].dtype))
    has_a_key = expected.log_sum > -1e29  # unless the score formula hides them all
    _compare("normalizer", ours.log_sum.cpu()[has_a_key], expected.log_sum[has_a_key], 1e-3)
    # A probability next to the threshold may vote either way.
    share_of_misses = 0.01 if given.below_uniform else 0
    _compare("tally", ours.tally, expected.tally, tolerance=1e-3, share_of_misses=share_of_misses)


def try_linear(x: Tensor, weight: QuantizedWeight, variant: linear.Variant) -> None:
    """Try the kernel on the real weights. Only their first and last panels are compared."""
    rows = _Random().normal(variant.row_tile + 3, variant.inputs).to(x.dtype)
    ours = linear.linear_in_triton(rows.to(x.device), weight, variant)
    _compare_panels(ours, rows, weight)


def try_expert_linear(x: Tensor, weight: QuantizedWeight, variant: linear.Variant) -> None:
    rows = _Random().normal(variant.row_tile + 6, variant.inputs).to(x.dtype)
    last = len(weight.packed) - 1
    experts = torch.tensor(
        [last, NOBODY, 0, *[last] * variant.row_tile, 0, NOBODY, 0], device="cpu"
    )
    ours = linear.expert_linear_in_triton(rows.to(x.device), weight, experts.to(x.device), variant)
    ours = ours.cpu()
    for expert in (0, last):
        of_expert = QuantizedWeight(weight.packed[expert], weight.scales[expert])
        _compare_panels(ours[experts == expert], rows[experts == expert], of_expert)
    if ours[experts == NOBODY].any():
        raise MismatchError("a row without an expert is not zero")


def try_float_experts(weights: Tensor, variant: float_experts.Variant) -> None:
    """Try the kernel on the real weights. Only their first and last outputs are compared."""
    rows = _Random().normal(2 * variant.row_tile + 6, variant.inputs).to(weights.dtype)
    last = len(weights) - 1
    many = [last] * (2 * variant.row_tile)
    experts = torch.tensor([last, NOBODY, 0, *many, 0, NOBODY, 0], device="cpu")
    ours = float_experts.float_experts_in_triton(
        rows.to(weights.device), weights, experts.to(weights.device), variant
    ).cpu()
    width = variant.output_tile + 3
    for expert in (0, last):
        for some in (slice(width), slice(-width, None)):
            expected = rows[experts == expert].double() @ weights[expert, :, some].cpu().double()
            _compare("output", ours[experts == expert, some], expected, _tolerance(rows.dtype))
    if ours[experts == NOBODY].any():
        raise MismatchError("a row without an expert is not zero")


def _compare_panels(ours: Tensor, rows: Tensor, weight: QuantizedWeight) -> None:
    panels = len(weight.packed)
    for first in (0, max(panels - 3, 0)):
        some = ours[:, first * PANEL : (first + 3) * PANEL]
        packed = weight.packed[first : first + 3].cpu()
        scales = weight.scales[first : first + 3].cpu()
        expected = quantized_linear(rows.double(), packed, scales, some.shape[1])
        _compare("output", some, expected, _tolerance(rows.dtype))


class _Random:
    """Seeded numbers on the CPU, whatever torch's default device and type are."""

    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def like(self, real: Tensor | None, *shape: int) -> Tensor | None:
        """Positive numbers of the real operand's type, if there is such an operand."""
        return None if real is None else self.normal(*shape).abs().to(real.dtype)


def _attention_operands(like: AttentionOperands, variant: attention.Variant) -> AttentionOperands:
    random = _Random()
    heads = min(like.keys[0].shape[1], 2)
    tokens = ceil_div(variant.tile + 1, variant.group)
    first_run = (SPLIT_BLOCKS + 1) * variant.block + 5
    runs = [first_run, *[7] * (len(like.keys) - 1)]
    slots = sum(runs)

    def stored(real: Tensor, width: int) -> tuple[list[Tensor], list[Tensor]]:
        vectors = random.normal(ROWS, heads, slots, width)
        if like.bits is None:
            return list(vectors.to(real.dtype).split(runs, 2)), []
        packed, scales = quantize.encode(vectors, like.bits)
        return list(packed.split(runs, 2)), list(scales.split(runs, 2))

    keys, key_scales = stored(like.keys[0], variant.key_width)
    values, value_scales = stored(like.values[0], variant.value_width)
    # Round the queries so that the kernel holds them exactly: in one 16-bit float, or in two if
    # the cache is quantized.
    steps = 1024 if like.bits else 8
    query = random.normal(ROWS * tokens, heads * variant.group, variant.key_width)
    query = (steps * query).round() / steps
    # Each head has the same positions in an order of its own, and the last few are in the future.
    key_positions = random.normal(ROWS, 1 if variant.shares_positions else heads, slots).argsort(2)
    key_positions[key_positions < 5] -= variant.window  # and the window has passed the first few
    starts = slots - tokens - torch.tensor([[3], [20]], device="cpu")
    query_positions = starts + torch.arange(tokens, device="cpu")
    counters = 2
    return like._replace(
        query=query.to(like.query.dtype),
        query_positions=query_positions.to(like.query_positions.dtype),
        keys=keys,
        values=values,
        key_scales=key_scales,
        value_scales=value_scales,
        residuals=random.like(like.residuals, ROWS, heads, RECENT + tokens, variant.key_width),
        outliers=random.like(like.outliers, ROWS, heads, slots, variant.outliers),
        basis=random.like(like.basis, heads, variant.outliers, variant.key_width),
        key_positions=key_positions.to(like.key_positions.dtype),
        bias=random.like(like.bias, ROWS, heads, slots),
        tables=[table.cpu() for table in like.tables],
        tally=None if like.tally is None else 1e-3 * random.normal(ROWS, heads, slots, counters),
        weights=random.like(like.weights, ROWS, counters, tokens),
        fade=random.like(like.fade, ROWS, 1, 1, 1),
        scale=2 * variant.key_width**-0.5,
    )


def _on(device: torch.device, operands: Nested) -> Nested:
    return tree_map_only(Tensor, lambda x: x.to(device), operands)


def _precise(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _tolerance(dtype: torch.dtype) -> float:
    """What rounding an operand of a matmul to this type may cost, with room to spare."""
    return max(2 * torch.finfo(dtype).eps, 1e-3) if dtype.is_floating_point else 1e-3


def _compare(
    name: str, ours: Tensor, expected: Tensor, tolerance: float, share_of_misses: float = 0
) -> None:
    """Raise if more than ``share_of_misses`` of the numbers are off by more than ``tolerance``.

    ``tolerance`` is a share of the largest expected number.
    """
    if not expected.numel():
        return
    errors = (ours.cpu().double() - expected).abs()
    misses = ~(errors <= tolerance * expected.abs().max())  # NaN is a miss
    if misses.float().mean() > share_of_misses:
        raise MismatchError(f"its {name} differs from ATen's by up to {float(errors.max()):.2g}")
