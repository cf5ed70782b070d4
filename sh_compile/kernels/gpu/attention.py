"""Chooses the tiles of the Triton attention kernels, and launches them.

A *slot* is the place of one cached key and value. A head's slots are cut into *splits*, so that
even one row's decode step fills a GPU. Each split gives a softmax of its own, and these are merged.
Only then is each slot's probability known, so a last kernel counts the *votes*: it adds the
probabilities to the slot's *tally*, by which the eviction policy ranks slots.

No choice depends on the number of rows or on timing: there is no autotuning, and a row's results do
not depend on its batch.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...layout import RECENT
from ..operands import AttentionOperands, AttentionResults, empty_results
from .launching import ceil_div, compiler_options, dense, power_of_two
from .score_function import specs_of

SHORTEST_SPLIT = 256  # slots


class Tiling(NamedTuple):
    """How much one program of a kernel takes at a time."""

    tile: int  # queries
    voting_tile: int  # queries that are scored again for their votes
    block: int  # slots
    key_piece: int  # channels, at most
    warps: int
    stages: int  # blocks that are in flight


# With these no kernel spills registers, as tests/kernels/triton_builds.py shows.
DECODE = Tiling(tile=16, voting_tile=16, block=64, key_piece=128, warps=4, stages=3)
PREFILL = Tiling(tile=64, voting_tile=64, block=32, key_piece=128, warps=4, stages=3)
QUANTIZED_DECODE = Tiling(tile=16, voting_tile=16, block=32, key_piece=128, warps=4, stages=4)
QUANTIZED_PREFILL = Tiling(tile=32, voting_tile=16, block=64, key_piece=128, warps=8, stages=2)
WIDE_HEADS = Tiling(tile=16, voting_tile=16, block=32, key_piece=128, warps=4, stages=2)
FLOAT32 = Tiling(tile=16, voting_tile=16, block=32, key_piece=32, warps=8, stages=1)


@dataclass(frozen=True)
class Variant:
    """The constants that the kernels are compiled for. 0 stands for None."""

    group: int  # query heads for each KV head
    key_width: int
    value_width: int
    bits: int
    outliers: int
    window: int
    span: int
    shares_positions: bool
    below_uniform: bool

    keeps_scores: bool  # for the votes, which otherwise read the keys and score them again
    tile: int
    block: int
    key_piece: int
    value_piece: int
    merging_tile: int  # queries; decode has few of them, and many splits
    voting_tokens: int  # a tile of `count_votes` has so many tokens
    voting_members: int  # times so many heads of a group
    voting_block: int
    warps: int
    stages: int

    @classmethod
    def of(cls, given: AttentionOperands) -> Self:
        keys = given.keys[0]
        tokens = given.query_positions.shape[1]
        _, query_heads, key_width = given.query.shape
        group = query_heads // keys.shape[1]
        queries = tokens * group

        tiling = _tiling(given, queries)
        # The votes need the scores. Keeping them writes and reads 4 bytes for each query and slot,
        # and scoring again reads the slot's key. Take whichever moves fewer bytes.
        keeps_scores = given.tally is not None and 2 * 4 * queries <= _bytes_of_a_slot(keys)
        voting_members = power_of_two(group, 1, 16)
        voting_tokens = 1 if keeps_scores else tiling.voting_tile // voting_members
        # The last piece is filled up with zeros, and a narrower one wastes less.
        widest_piece = min(tiling.key_piece, 128 if key_width % 128 == 0 else 64)
        return cls(
            group=group,
            key_width=key_width,
            value_width=given.value_width,
            bits=given.bits or 0,
            outliers=0 if given.outliers is None else given.outliers.shape[3],
            window=given.window or 0,
            span=given.span or 0,
            shares_positions=given.key_positions.shape[1] == 1,
            below_uniform=given.below_uniform,
            keeps_scores=keeps_scores,
            tile=tiling.tile,
            block=tiling.block,
            key_piece=power_of_two(key_width, 16, widest_piece),
            value_piece=power_of_two(given.value_width, 16, 256),
            merging_tile=1 if tokens == 1 else 8,
            voting_tokens=voting_tokens,
            voting_members=voting_members,
            voting_block=128 if keeps_scores else tiling.block,
            warps=tiling.warps,
            stages=tiling.stages,
        )


def _tiling(given: AttentionOperands, queries: int) -> Tiling:
    """Choose the tiling for a step in which each KV head has so many queries."""
    if given.keys[0].dtype == torch.float32:
        return FLOAT32
    if max(given.query.shape[2], given.value_width) > 128:
        return WIDE_HEADS
    if queries <= DECODE.tile:
        return QUANTIZED_DECODE if given.bits else DECODE
    return QUANTIZED_PREFILL if given.bits else PREFILL


def _bytes_of_a_slot(vectors: Tensor) -> int:
    return vectors.shape[3] * vectors.itemsize


def blocks_of_a_split(given: AttentionOperands, variant: Variant) -> int:
    """Choose so many blocks that a split's output takes at most an eighth of its slots' bytes."""
    output_bytes = 4 * given.query_positions.shape[1] * variant.group * variant.value_width
    slot_bytes = _bytes_of_a_slot(given.keys[0]) + _bytes_of_a_slot(given.values[0])
    return ceil_div(max(8 * output_bytes // slot_bytes, SHORTEST_SPLIT), variant.block)


def attend_in_triton(
    given: AttentionOperands, variant: Variant, split_blocks: int
) -> AttentionResults:
    """Launch the kernels on the current stream, with no wait and no copy from the CPU."""
    from . import attention_kernels as kernels
    from .formula_kernels import score_function
    from .score_kernels import ScoreInputs

    rows, tokens = given.query_positions.shape
    heads = given.keys[0].shape[1]
    all_slots = given.key_positions.shape[2]
    queries = rows * tokens * heads * variant.group
    query = dense(given.query)

    def floats(*shape: int) -> Tensor:
        return query.new_empty(shape, dtype=torch.float32)

    def dot_queries(vectors: Tensor | None, count: int, are_residuals: bool) -> Tensor | None:
        if vectors is None:
            return None
        dots = floats(queries, count)
        kernels.dot_queries[queries, ceil_div(count, 16)](
            query=query,
            vectors=dense(vectors),
            dots=dots,
            tokens=tokens,
            heads=heads,
            COUNT=count,
            GROUP=variant.group,
            WIDTH=variant.key_width,
            ARE_RESIDUALS=are_residuals,
            **compiler_options(),
        )
        return dots

    inputs = ScoreInputs(
        query=query,
        query_positions=dense(given.query_positions),
        keys=None,
        key_scales=None,
        key_positions=dense(given.key_positions),
        bias=dense(given.bias),
        outliers=dense(given.outliers),
        outlier_dots=dot_queries(given.basis, variant.outliers, are_residuals=False),
        residual_dots=dot_queries(given.residuals, RECENT, are_residuals=True),
    )
    is_plain = given.score == "score"
    scoring = {
        "tables": tuple(dense(table) for table in given.tables),
        "kept_scores": floats(queries, all_slots) if variant.keeps_scores else None,
        "scale": float(given.scale),
        "tokens": tokens,
        "heads": heads,
        "VARIANT": variant,
        "SCORE_FUNCTION": None if is_plain else score_function(given.score, specs_of(given.tables)),
        **compiler_options(variant.warps, variant.stages),
    }

    run_slots = [keys.shape[2] for keys in given.keys]
    run_splits = [ceil_div(slots, split_blocks * variant.block) for slots in run_slots]
    splits = sum(run_splits)
    partial = kernels.Softmax(
        output=floats(queries, splits, variant.value_width),
        top=floats(queries, splits),
        total=floats(queries, splits),
    )
    tiles = rows * heads * ceil_div(tokens * variant.group, variant.tile)
    pieces = ceil_div(variant.value_width, variant.value_piece)
    for run, slots in enumerate(run_slots):
        inputs = inputs._replace(
            keys=dense(given.keys[run]),
            key_scales=dense(given.key_scales[run]) if given.bits else None,
        )
        kernels.attend_to_split[tiles, run_splits[run], pieces](
            inputs=inputs,
            values=dense(given.values[run]),
            value_scales=dense(given.value_scales[run]) if given.bits else None,
            partial=partial,
            run_start=sum(run_slots[:run]),
            run_slots=slots,
            all_slots=all_slots,
            split_blocks=split_blocks,
            first_split=sum(run_splits[:run]),
            splits=splits,
            **scoring,
        )

    results = empty_results(given)
    merged = kernels.Softmax(output=results.output, top=floats(queries), total=floats(queries))
    kernels.merge_splits[ceil_div(queries, variant.merging_tile), pieces](
        partial=partial,
        merged=merged,
        log_sum=results.log_sum,
        queries=queries,
        splits=splits,
        TILE=variant.merging_tile,
        WIDTH=variant.value_width,
        PIECE=variant.value_piece,
        BITS=variant.bits,
        **compiler_options(warps=8 if variant.value_piece > 128 else 4),
    )

    if given.tally is not None:
        counters = given.tally.shape[3]
        tally = kernels.Tally(
            old=dense(given.tally),
            new=results.tally,
            weights=dense(given.weights),
            fade=dense(given.fade),
        )
        kernels.count_votes[rows * heads * counters, ceil_div(all_slots, variant.voting_block)](
            inputs=inputs, merged=merged, tally=tally, slots=all_slots, counters=counters, **scoring
        )
    return results
