"""The Triton kernels of attention with its votes. ``attention.py`` launches them, in this order.

``attention.py`` explains splits, votes and tallies, and ``score_kernels.py`` tiles, blocks, pieces
and runs.

No kernel uses atomics, so the results are the same at every run. Sizes that differ from step to
step are never specialized on, so the code that was checked at first use is the code that runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .score_kernels import (
    HIDDEN,
    ScoreInputs,
    add_matmul,
    load_queries,
    load_slots,
    locate_block,
    locate_tile,
    score_block,
)


class Softmax(NamedTuple):
    """An attention output, with what it takes to merge it with that of other slots."""

    output: tl.tensor  # [..., Dv]
    top: tl.tensor  # the highest score
    total: tl.tensor  # the sum of exp(score - top)


class Tally(NamedTuple):
    old: tl.tensor  # [B, H, S, C]
    new: tl.tensor
    weights: tl.tensor  # [B, C, T]
    fade: tl.tensor  # [B], or None


@triton.jit(do_not_specialize=["tokens", "heads"])
def dot_queries(
    query: tl.tensor,
    vectors: tl.tensor,
    dots: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    COUNT: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ARE_RESIDUALS: tl.constexpr,
) -> None:
    """Multiply a query by ``COUNT`` vectors: its head's outlier basis, or its newest residuals."""
    place = tl.program_id(0).to(tl.int64)
    head = place // GROUP % heads
    flat_token = place // GROUP // heads
    if ARE_RESIDUALS:  # the last of them is that of the query's own token
        kv_head = flat_token // tokens * heads + head
        first = kv_head * (COUNT + tokens) + flat_token % tokens + 1
    else:
        first = head * COUNT
    number = tl.program_id(1) * 16 + tl.arange(0, 16)
    sums = tl.zeros([16], tl.float32)
    for start in range(0, WIDTH, 128):
        channel = start + tl.arange(0, 128)
        own = tl.load(query + place * WIDTH + channel, channel < WIDTH, 0.0)
        offsets = (first + number)[:, None] * WIDTH + channel[None, :]
        exists = (number < COUNT)[:, None] & (channel < WIDTH)[None, :]
        others = tl.load(vectors + offsets, exists, 0.0)
        sums += tl.sum(others.to(tl.float32) * own.to(tl.float32)[None, :], 1)
    tl.store(dots + place * COUNT + number, sums, number < COUNT)


@triton.jit(
    do_not_specialize=[
        "tokens",
        "heads",
        "run_start",
        "run_slots",
        "all_slots",
        "split_blocks",
        "first_split",
        "splits",
    ]
)
def attend_to_split(
    inputs: ScoreInputs,
    tables: tl.tuple,
    values: tl.tensor,
    value_scales: tl.tensor,
    partial: Softmax,
    kept_scores: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    run_start: tl.tensor,
    run_slots: tl.tensor,
    all_slots: tl.tensor,
    split_blocks: tl.tensor,
    first_split: tl.tensor,
    splits: tl.tensor,
    VARIANT: tl.constexpr,
    SCORE_FUNCTION: tl.constexpr,
) -> None:
    """Attend from one tile of queries to one split of a run's slots, for one piece of the values.

    ``partial`` is [N * H * G, splits, ...], and its output is not yet divided by its total.
    ``kept_scores`` is [N * H * G, S], or None if the votes will score the slots again. Each piece
    of the values stores the same scores, top and total.
    """
    TILE: tl.constexpr = VARIANT.tile
    BLOCK: tl.constexpr = VARIANT.block
    WIDTH: tl.constexpr = VARIANT.value_width
    PIECE: tl.constexpr = VARIANT.value_piece
    tiles = tl.cdiv(tokens * VARIANT.group, TILE)
    kv_head = tl.program_id(0) // tiles
    index = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    token = index // VARIANT.group
    tile = locate_tile(inputs, kv_head, token, index % VARIANT.group, tokens, heads, VARIANT)
    queries = load_queries(inputs, tile, VARIANT)
    first_channel = tl.program_id(2) * PIECE

    top = tl.full([TILE], 2 * HIDDEN, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, PIECE], tl.float32)
    start = tl.program_id(1) * split_blocks * BLOCK
    end = tl.minimum(start + split_blocks * BLOCK, run_slots)
    for first_slot in tl.range(start, end, BLOCK, num_stages=VARIANT.stages):
        number = first_slot + tl.arange(0, BLOCK)
        block = locate_block(
            inputs, kv_head, number, heads, run_start, run_slots, all_slots, VARIANT
        )
        scores = score_block(inputs, tables, queries, tile, block, scale, VARIANT, SCORE_FUNCTION)
        if kept_scores is not None:
            own = kept_scores + tile.place * all_slots + run_start
            is_kept = tile.is_real[:, None] & block.is_real[None, :]
            tl.store(own[:, None] + number[None, :], scores, is_kept)

        new_top = tl.maximum(top, tl.max(scores, 1))
        shares = tl.exp(scores - new_top[:, None])
        rescale = tl.exp(top - new_top)
        top = new_top
        total = total * rescale + tl.sum(shares, 1)
        if VARIANT.bits != 0:
            scales = tl.load(value_scales + block.start_in_run + number, block.is_real, 0.0)
            shares *= scales.to(tl.float32)[None, :]
        some = load_slots(values, block, first_channel, WIDTH, PIECE, VARIANT.bits)
        output = add_matmul(output * rescale[:, None], shares, some, VARIANT.bits)

    place = tile.place * splits + first_split + tl.program_id(1)
    tl.store(partial.top + place, top, tile.is_real)
    tl.store(partial.total + place, total, tile.is_real)
    channel = first_channel + tl.arange(0, PIECE)
    offsets = place[:, None] * WIDTH + channel[None, :]
    tl.store(partial.output + offsets, output, tile.is_real[:, None] & (channel < WIDTH)[None, :])


@triton.jit(do_not_specialize=["queries", "splits"])
def merge_splits(
    partial: Softmax,
    merged: Softmax,
    log_sum: tl.tensor,
    queries: tl.tensor,
    splits: tl.tensor,
    TILE: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """Merge the splits of ``TILE`` queries, for one piece of the values."""
    AT_A_TIME: tl.constexpr = 16 // TILE
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    is_query = place < queries
    channel = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    top = tl.full([TILE], 2 * HIDDEN, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, PIECE], tl.float32)
    for first in range(0, splits, AT_A_TIME):
        split = (first + tl.arange(0, AT_A_TIME))[None, :]
        exists = is_query[:, None] & (split < splits)
        own = place[:, None] * splits + split
        tops = tl.load(partial.top + own, exists, float("-inf"))
        totals = tl.load(partial.total + own, exists, 0.0)
        offsets = own[:, :, None] * WIDTH + channel
        outputs = tl.load(partial.output + offsets, exists[:, :, None] & (channel < WIDTH), 0.0)

        new_top = tl.maximum(top, tl.max(tops, 1))
        shares = tl.exp(tops - new_top[:, None])
        rescale = tl.exp(top - new_top)
        top = new_top
        total = total * rescale + tl.sum(shares * totals, 1)
        output = output * rescale[:, None] + tl.sum(shares[:, :, None] * outputs, 1)

    # `load_slots` gives 4-bit channels in the order in which they are packed.
    target = channel // 2 + channel % 2 * (WIDTH // 2) if BITS == 4 else channel
    results = merged.output + place[:, None] * WIDTH + target
    tl.store(results, output / total[:, None], is_query[:, None] & (channel < WIDTH))
    if tl.program_id(1) == 0:
        tl.store(merged.top + place, top, is_query)
        tl.store(merged.total + place, total, is_query)
        tl.store(log_sum + place, top + tl.log(total), is_query)


@triton.jit(do_not_specialize=["tokens", "heads", "slots", "counters"])
def count_votes(
    inputs: ScoreInputs,
    tables: tl.tuple,
    merged: Softmax,
    kept_scores: tl.tensor,
    tally: Tally,
    scale: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    counters: tl.tensor,
    VARIANT: tl.constexpr,
    SCORE_FUNCTION: tl.constexpr,
) -> None:
    """Add the votes of all of a head's queries to one counter of one block of its slots."""
    TOKENS: tl.constexpr = VARIANT.voting_tokens
    MEMBERS: tl.constexpr = VARIANT.voting_members
    BLOCK: tl.constexpr = VARIANT.voting_block
    kv_head = tl.program_id(0) // counters
    counter = tl.program_id(0) % counters
    row = kv_head // heads
    number = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    block = locate_block(inputs, kv_head, number, heads, 0, slots, slots, VARIANT)
    index = tl.arange(0, TOKENS * MEMBERS)

    counted = tl.zeros([TOKENS, BLOCK], tl.float32)
    for first_token in range(0, tokens, TOKENS):
        group_sums = tl.zeros([TOKENS, BLOCK], tl.float32)
        for first_member in range(0, VARIANT.group, MEMBERS):
            member = first_member + index % MEMBERS
            tile = locate_tile(
                inputs, kv_head, first_token + index // MEMBERS, member, tokens, heads, VARIANT
            )
            is_real = tile.is_real[:, None] & block.is_real[None, :]
            if kept_scores is not None:
                own = kept_scores + tile.place * slots
                scores = tl.load(own[:, None] + number[None, :], is_real, 0.0)
            else:
                queries = load_queries(inputs, tile, VARIANT)
                scores = score_block(
                    inputs, tables, queries, tile, block, scale, VARIANT, SCORE_FUNCTION
                )
            top = tl.load(merged.top + tile.place, tile.is_real, 0.0)
            inverse = 1 / tl.load(merged.total + tile.place, tile.is_real, 1.0)
            # A score that is computed anew may round to a little more than the highest.
            below_top = tl.minimum(scores - top[:, None], 0.0, propagate_nan=tl.PropagateNan.ALL)
            p = tl.where(is_real, tl.exp(below_top) * inverse[:, None], 0.0)
            group_sums += tl.sum(tl.reshape(p, [TOKENS, MEMBERS, BLOCK]), 1)

        token = first_token + tl.arange(0, TOKENS)
        votes = group_sums * (1 / VARIANT.group)
        if VARIANT.below_uniform:
            position = tl.load(inputs.query_positions + row * tokens + token, token < tokens, 0)
            position = position.to(tl.int32)[:, None]
            # The first token gives its one slot exactly 1, which rounding must not make less.
            is_low = (votes * (position + 1).to(tl.float32) < 1) & (position > 0)
            votes = tl.where(is_low & (block.position[None, :] <= position), 1.0, 0.0)
        own_weights = tally.weights + (row * counters + counter).to(tl.int64) * tokens
        counted += votes * tl.load(own_weights + token, token < tokens, 0.0)[:, None]

    offsets = (block.start_in_all + number) * counters + counter
    old = tl.load(tally.old + offsets, block.is_real, 0.0)
    if tally.fade is not None:
        old *= tl.load(tally.fade + row)
    tl.store(tally.new + offsets, old + tl.sum(counted, 0), block.is_real)
