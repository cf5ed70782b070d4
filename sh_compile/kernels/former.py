"""The operators that saved folders of earlier releases name, in terms of today's."""

import torch
from torch import Tensor

from .operands import AttentionOperands
from .operators import FUSED_ATTENTION


def _native_attention(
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
    """Compute ``fused_attention`` on one run of slots, with 0 for an integer that is None."""
    operands = AttentionOperands(
        query=query,
        query_positions=query_positions,
        keys=[keys],
        values=[values],
        key_scales=[] if key_scales is None else [key_scales],
        value_scales=[] if value_scales is None else [value_scales],
        residuals=residuals,
        outliers=outliers,
        basis=basis,
        key_positions=key_positions,
        bias=bias,
        tables=[],
        tally=tally,
        weights=weights,
        fade=fade,
        score="score",
        scale=scale,
        bits=bits or None,
        window=window or None,
        span=span or None,
        below_uniform=False,
    )
    output, new_tally, _ = FUSED_ATTENTION(*operands)
    return output, new_tally


# As an implicit composite it is traced through, so compiled code calls today's operator directly.
_NAME = "sh_compile::native_attention"
torch.library.define(_NAME, torch.library.infer_schema(_native_attention, mutates_args=()))
torch.library.impl(_NAME, "CompositeImplicitAutograd", _native_attention)
