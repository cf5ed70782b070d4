"""The operators that have a C++ kernel for the CPU.

Each also has a body in plain ATen. That is the kernel's reference, and runs wherever the kernel
does not: on other devices, and until a library with the kernels has been loaded.
"""

import inspect
from collections.abc import Callable, Sequence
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
    """Attend to one tensor of cached keys, and add the probabilities to each key's ``tally``.

    The arguments are those of ``attend`` and ``tally_votes``, with 0 for an integer that is None.
    The kernel takes the query in float32.
    """
    mask = slot_mask(query_positions, key_positions, window or None, span or None)
    output, p, _ = attend(
        query=query,
        query_positions=query_positions,
        keys=[keys],
        values=[values],
        key_scales=[] if key_scales is None else [key_scales],
        value_scales=[] if value_scales is None else [value_scales],
        residuals=residuals,
        key_positions=key_positions,
        mask=mask,
        bias=bias,
        tables=[],
        score="score",
        scale=scale,
        bits=bits or None,
        normalizer=False,
        outliers=outliers,
        basis=basis,
    )
    if tally is None or weights is None:
        return output.contiguous(), p.new_empty(*key_positions.shape, 0)
    return output.contiguous(), tally_votes(tally, p, weights, fade).contiguous()


def name_attention_operands(args: Sequence[Any]) -> dict[str, Any]:
    """Name the arguments of ``native_attention``, which torch's dispatcher passes by position."""
    return dict(zip(_ATTENTION_OPERANDS, args, strict=True))


_ATTENTION_OPERANDS = tuple(inspect.signature(attend_and_tally).parameters)


def _attention_like(*args: Any) -> tuple[Tensor, Tensor]:
    given = name_attention_operands(args)
    query = given["query"]
    width = given["values"].shape[3] * (2 if given["bits"] == 4 else 1)
    counters = 0 if given["tally"] is None else given["tally"].shape[3]
    output = query.new_empty(*query.shape[:2], width)
    return output, query.new_empty(*given["keys"].shape[:3], counters)


def _linear(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Multiply float32 [rows, inputs] by a quantized weight.

    The kernel quantizes ``x`` too, to 8 bits in the weight's blocks.
    """
    return quantized_linear(x, packed, scales, outputs)


def streamed(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply float32 [rows, inputs] by [outputs, inputs]. The kernel is for a few rows."""
    return x @ weight.T


def _gaps_like(some: Tensor, keys: Tensor, norms: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    return some.new_empty(ends.shape), ends.new_empty(ends.shape)


def declare(
    name: str, body: Callable[..., Any], fake: Callable[..., Any], schema: str | None = None
) -> Any:
    """Define the operator ``sh_compile::name``, by default with the signature of its ATen body.

    ``torch.library.custom_op`` is not used, since it runs Python before the kernel in every call.
    """
    qualified = f"sh_compile::{name}"
    torch.library.define(qualified, schema or torch.library.infer_schema(body, mutates_args=()))
    torch.library.impl(qualified, "CompositeExplicitAutograd", body)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.sh_compile, name).default


NATIVE_ATTENTION = declare("native_attention", attend_and_tally, _attention_like)
NATIVE_GAPS = declare("native_gaps", least_gaps, _gaps_like)
NATIVE_LINEAR = declare("native_linear", _linear, linear_like)
NATIVE_ROTATE = declare("native_rotate", rotate, rotate)
NATIVE_STREAMED = declare("native_streamed", streamed, streamed)
NATIVE_ENCODE = declare("native_encode", quantize_vectors, quantize_vectors)
