"""The operators that have a native kernel.

Each also has a body in plain ATen. That is the kernel's reference, and runs wherever the kernel
does not: on other devices, and until a library with the kernels has been loaded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.attention import attend, slot_mask
from ..ops.importance import tally_votes
from ..ops.nearest import least_gaps
from ..ops.quantize import quantize_vectors, rotate
from ..ops.quantized_weights import linear_like, quantized_linear


def attend_and_tally(
    query: Tensor,
    query_positions: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    residuals: Tensor | None,
    outliers: Tensor | None,
    basis: Tensor | None,
    key_positions: Tensor,
    bias: Tensor | None,
    tally: Tensor | None,
    weights: Tensor | None,
    fade: Tensor | None,
    scale: float,
    bits: int,
    window: int,
    span: int,
) -> tuple[Tensor, Tensor]:
    """``attend`` on one run of slots, and ``tally_votes`` of its probabilities. 0 stands for None.

    The kernel takes the query in float32.
    """
    mask = slot_mask(query_positions, key_positions, window or None, span or None)
    scales = ([] if x is None else [x] for x in (key_scales, value_scales))
    output, p, _ = attend(
        query,
        query_positions,
        [keys],
        [values],
        next(scales),
        next(scales),
        residuals,
        key_positions,
        mask,
        bias,
        [],
        "score",
        scale,
        bits or None,
        False,
        outliers,
        basis,
    )
    if tally is None or weights is None:
        return output.contiguous(), p.new_empty(*key_positions.shape, 0)
    return output.contiguous(), tally_votes(tally, p, weights, fade).contiguous()


def _attention_like(
    query: Tensor, positions: Tensor, keys: Tensor, values: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    *_, tally, _, _, _, bits, _, _ = rest
    width = values.shape[3] * (1 + (bits == 4))
    counters = 0 if tally is None else tally.shape[3]
    return query.new_empty(*query.shape[:2], width), query.new_empty(*keys.shape[:3], counters)


def _linear(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Of float32 [rows, inputs]. The kernel rounds ``x`` too, to 8 bits in the weight's blocks."""
    return quantized_linear(x, packed, scales, outputs)


def streamed(x: Tensor, weight: Tensor) -> Tensor:
    """Of float32 [rows, inputs] and [outputs, inputs]. The kernel is for a few rows."""
    return x @ weight.T


def _gaps_like(some: Tensor, keys: Tensor, norms: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    return some.new_empty(ends.shape), ends.new_empty(ends.shape)


def _declare(name: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Not by ``custom_op``, which would put Python before the kernel in every call."""
    qualified = f"sh_compile::{name}"
    torch.library.define(qualified, torch.library.infer_schema(body, mutates_args=()))
    torch.library.impl(qualified, "CompositeExplicitAutograd", body)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.sh_compile, name).default


NATIVE_ATTENTION = _declare("native_attention", attend_and_tally, _attention_like)
NATIVE_GAPS = _declare("native_gaps", least_gaps, _gaps_like)
NATIVE_LINEAR = _declare("native_linear", _linear, linear_like)
NATIVE_ROTATE = _declare("native_rotate", rotate, rotate)
NATIVE_STREAMED = _declare("native_streamed", streamed, streamed)
NATIVE_ENCODE = _declare("native_encode", quantize_vectors, quantize_vectors)
