"""The operators that have a C++ kernel for the CPU.

Each also has a body in plain ATen. That is the kernel's reference, and runs wherever the kernel
does not: on other devices, and until a library with the kernels has been loaded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops import slots
from ..ops.evicting import sum_by_target, take_slots
from ..ops.nearest import least_gaps
from ..ops.quantize import decode, encode, quantize_vectors, rotate, rotate_vectors
from ..ops.quantized_weights import linear_like, quantized_linear
from .operands import SCHEMA, AttentionOperands, attend_in_aten, empty_results


def _linear(x: Tensor, packed: Tensor, scales: Tensor, outputs: int) -> Tensor:
    """Multiply float32 [rows, inputs] by a quantized weight.

    The kernel quantizes ``x`` too, to 8 bits in the weight's blocks.
    """
    return quantized_linear(x, packed, scales, outputs)


def streamed(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply float32 [rows, inputs] by [outputs, inputs]. The kernel is for a few rows."""
    return x @ weight.T


def store(
    keys: Tensor,
    values: Tensor,
    key_scales: Tensor,
    value_scales: Tensor,
    new_keys: Tensor,
    new_values: Tensor,
    index: Tensor,
    real: Tensor,
    bits: int,
    rotated: bool,
) -> None:
    """Quantize a step's vectors [N, H, W], and write those of its real tokens into their slots.

    With ``rotated`` they are rotated first. ``ops/slots.py`` explains ``index`` and ``real``.
    """
    for new, states in ((new_keys, (keys, key_scales)), (new_values, (values, value_scales))):
        encoded = encode(rotate_vectors(new) if rotated else new, bits)
        for state, x in zip(states, encoded, strict=True):
            slots.write_slots_(state, index, slots.entries(x, slots.read_slots(state, index), real))


def decode_floats(packed: Tensor, scales: Tensor, bits: int) -> Tensor:
    return decode(packed, scales, bits, torch.float32).contiguous()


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


FUSED_ATTENTION = declare(
    "fused_attention",
    body=lambda *args: attend_in_aten(AttentionOperands.of(*args)),
    fake=lambda *args: tuple(empty_results(AttentionOperands.of(*args))),
    schema=SCHEMA,
)
NATIVE_GAPS = declare("native_gaps", least_gaps, _gaps_like)
NATIVE_LINEAR = declare("native_linear", _linear, linear_like)
NATIVE_ROTATE = declare("native_rotate", rotate, rotate)
NATIVE_STREAMED = declare("native_streamed", streamed, streamed)
NATIVE_STORE = declare(
    "native_store",
    body=store,
    fake=lambda *_: None,
    schema=torch.library.infer_schema(
        store, mutates_args=("keys", "values", "key_scales", "value_scales")
    ),
)
NATIVE_DECODE = declare("native_decode", decode_floats, decode_floats)
NATIVE_TAKE = declare("native_take", take_slots, take_slots)
NATIVE_POOL = declare("native_pool", sum_by_target, sum_by_target)
NATIVE_ENCODE = declare("native_encode", quantize_vectors, quantize_vectors)
