"""What the operator ``fused_attention`` takes and returns, and its definition in plain ATen.

It has a C++ kernel and a Triton kernel. ``ops/attention.py`` explains the letters for sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..ops.attention import attend, slot_mask
from ..ops.importance import only_written, tally_votes, votes_below_uniform
from ..ops.quantize import rotate_vectors

# A list that may be empty is optional, since AOTInductor passes None for an empty one.
SCHEMA = (
    "(Tensor query, Tensor query_positions, Tensor[] keys, Tensor[] values, Tensor[]? key_scales, "
    "Tensor[]? value_scales, Tensor? residuals, Tensor? outliers, Tensor? basis, "
    "Tensor key_positions, Tensor? bias, Tensor[]? tables, Tensor? tally, Tensor? weights, "
    "Tensor? fade, str score, float scale, int? bits, int? window, int? span, bool below_uniform, "
    "bool rotated=False) -> (Tensor, Tensor, Tensor)"
)


class AttentionOperands(NamedTuple):
    """The arguments of ``attend``, ``slot_mask`` and ``tally_votes``, in ``SCHEMA``'s order."""

    query: Tensor  # [N, H * G, D]
    query_positions: Tensor  # [B, T]
    keys: Sequence[Tensor]  # runs of slots, [B, H, S_i, stored width]
    values: Sequence[Tensor]
    key_scales: Sequence[Tensor]  # [B, H, S_i, 1]; empty unless the slots are quantized
    value_scales: Sequence[Tensor]
    residuals: Tensor | None  # [B, H, RECENT + T, D]
    outliers: Tensor | None  # [B, H, S, n]
    basis: Tensor | None  # [H, n, D]
    key_positions: Tensor  # [B, H, S], or [B, 1, S] if all heads have the same
    bias: Tensor | None  # [B, H, S]
    tables: Sequence[Tensor]  # which the score formula reads
    tally: Tensor | None  # [B, H, S, C]
    weights: Tensor | None  # [B, C, T]
    fade: Tensor | None  # [B, 1, 1, 1]
    score: str
    scale: float
    bits: int | None
    window: int | None
    span: int | None
    below_uniform: bool  # whether a vote is `votes_below_uniform`, and not the probability
    rotated: bool = False  # whether to rotate the query into the slots' basis, and the output back

    @classmethod
    def of(cls, *args: Any) -> Self:
        """Name the arguments that torch's dispatcher passes."""
        given = cls(*args)
        return given._replace(
            key_scales=given.key_scales or [],
            value_scales=given.value_scales or [],
            tables=given.tables or [],
        )

    @property
    def value_width(self) -> int:
        return self.values[0].shape[3] * (2 if self.bits == 4 else 1)


class AttentionResults(NamedTuple):
    """The operator's results, in float32. Without a tally, the new one has no counters."""

    output: Tensor  # [N, H * G, Dv]
    tally: Tensor  # [B, H, S, C]
    log_sum: Tensor  # [N, H * G], the log-sum-exp of each query's scores


def empty_results(given: AttentionOperands) -> AttentionResults:
    tokens, query_heads, _ = given.query.shape
    rows, heads, _, _ = given.keys[0].shape
    slots = given.key_positions.shape[2]
    counters = 0 if given.tally is None else given.tally.shape[3]
    return AttentionResults(
        output=given.query.new_empty(tokens, query_heads, given.value_width, dtype=torch.float32),
        tally=given.query.new_empty(rows, heads, slots, counters, dtype=torch.float32),
        log_sum=given.query.new_empty(tokens, query_heads, dtype=torch.float32),
    )


def attend_rotated(
    attend: Callable[[AttentionOperands], Sequence[Tensor]], given: AttentionOperands
) -> AttentionResults:
    """Rotate in ATen, around an implementation of the operator that does not."""
    output, *others = attend(given._replace(query=rotate_vectors(given.query), rotated=False))
    return AttentionResults(rotate_vectors(output), *others)


def attend_in_aten(given: AttentionOperands) -> AttentionResults:
    """Compute the operator with the ATen lowerings of the nodes that it replaces."""
    if given.rotated:
        return attend_rotated(attend_in_aten, given)
    output, votes, log_sum = attend(
        query=given.query,
        query_positions=given.query_positions,
        keys=given.keys,
        values=given.values,
        key_scales=given.key_scales,
        value_scales=given.value_scales,
        residuals=given.residuals,
        key_positions=given.key_positions,
        mask=slot_mask(given.query_positions, given.key_positions, given.window, given.span),
        bias=given.bias,
        tables=given.tables,
        score=given.score,
        scale=given.scale,
        bits=given.bits,
        normalizer=True,
        outliers=given.outliers,
        basis=given.basis,
        piecewise=given.query.is_cuda,
    )
    if given.below_uniform:
        votes = votes_below_uniform(votes, given.query_positions)
        votes = only_written(votes, given.key_positions, given.query_positions)
    if given.tally is None or given.weights is None:
        rows, heads, _, _, slots = votes.shape
        tally = votes.new_empty(rows, heads, slots, 0)
    else:
        tally = tally_votes(given.tally, votes, given.weights, given.fade)
    return AttentionResults(output.contiguous(), tally.contiguous(), log_sum.contiguous())
