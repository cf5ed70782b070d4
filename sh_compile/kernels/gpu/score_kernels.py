"""Triton functions that read slots as they are stored, and score a tile of queries against them.

A *slot* is the place of one cached key and value. A *tile* is some queries of one KV head, and a
*block* is some of that head's slots. A wide vector is read in *pieces* of channels. Slots lie in
one tensor, a *run*, or in two for a sliding window's ring buffer: the ring itself, and what the
step has displaced from it. ``VARIANT`` is an ``attention.Variant``.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...layout import RECENT as _RECENT
from ...ops.attention import HIDDEN as _HIDDEN

RECENT = tl.constexpr(_RECENT)
HIDDEN = tl.constexpr(_HIDDEN)


class ScoreInputs(NamedTuple):
    """The tensors that scores are made of. All are contiguous, and an unused one is None."""

    query: tl.tensor  # [N, H * G, D]
    query_positions: tl.tensor  # [B, T]
    keys: tl.tensor  # of one run of slots: [B, H, S_i, stored width]
    key_scales: tl.tensor  # [B, H, S_i]
    key_positions: tl.tensor  # of all runs: [B, H, S] or [B, 1, S]
    bias: tl.tensor  # [B, H, S]
    outliers: tl.tensor  # [B, H, S, n]
    outlier_dots: tl.tensor  # [N, H * G, n], each query along the outliers' directions
    residual_dots: tl.tensor  # [N, H * G, RECENT], each query times its newest keys' residuals


class Tile(NamedTuple):
    """Some queries of one row and KV head. All fields but the last have an entry for each."""

    is_real: tl.tensor  # false past the last token, or past the group's last head
    place: tl.tensor  # among all N * H * G queries
    head: tl.tensor  # among the H * G query heads
    position: tl.tensor
    step_start: tl.tensor  # the position of the row's first token in this step


class Block(NamedTuple):
    """Some slots of one head: ``start + number``, with rows, heads and slots flattened."""

    is_real: tl.tensor  # false past the run's last slot
    number: tl.tensor  # within the run
    start_in_run: tl.tensor  # in the tensors that hold one run
    start_in_all: tl.tensor  # in those that hold all runs
    position: tl.tensor


@triton.jit
def locate_tile(
    inputs: ScoreInputs,
    kv_head: tl.tensor,
    token: tl.tensor,
    member: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    VARIANT: tl.constexpr,
) -> Tile:
    """Find queries. ``kv_head`` counts on through the rows, and ``member`` is within a group."""
    is_real = (token < tokens) & (member < VARIANT.group)
    flat_token = kv_head // heads * tokens + token
    head = kv_head % heads * VARIANT.group + member
    place = flat_token.to(tl.int64) * heads * VARIANT.group + head
    position = tl.load(inputs.query_positions + flat_token, is_real, 0).to(tl.int32)
    step_start = tl.load(inputs.query_positions + kv_head // heads * tokens).to(tl.int32)
    return Tile(is_real, place, head, position, step_start)


@triton.jit
def locate_block(
    inputs: ScoreInputs,
    kv_head: tl.tensor,
    number: tl.tensor,
    heads: tl.tensor,
    run_start: tl.tensor,
    run_slots: tl.tensor,
    all_slots: tl.tensor,
    VARIANT: tl.constexpr,
) -> Block:
    """Find the slots ``number`` of a run that starts at ``run_start`` among all a head's slots."""
    is_real = number < run_slots
    start_in_run = kv_head.to(tl.int64) * run_slots
    start_in_all = kv_head.to(tl.int64) * all_slots + run_start
    if VARIANT.shares_positions:
        positions = inputs.key_positions + (kv_head // heads).to(tl.int64) * all_slots + run_start
    else:
        positions = inputs.key_positions + start_in_all
    position = tl.load(positions + number, is_real, 0).to(tl.int32)
    return Block(is_real, number, start_in_run, start_in_all, position)


@triton.jit
def load_slots(
    vectors: tl.tensor,
    block: Block,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Load a piece [slots, PIECE]. Quantized slots give their levels, exactly, in bfloat16.

    At 4 bits the channels come as they are packed: those of a vector's two halves take turns.
    """
    PACKING: tl.constexpr = 2 if BITS == 4 else 1
    STORED: tl.constexpr = WIDTH // PACKING
    column = first // PACKING + tl.arange(0, PIECE // PACKING)
    offsets = block.number[:, None] * STORED + column[None, :]
    exists = block.is_real[:, None] & (column < STORED)[None, :]
    stored = tl.load(vectors + block.start_in_run * STORED + offsets, exists, 0)
    if BITS == 4:
        stored = tl.interleave(stored & 15, stored >> 4)
    if BITS != 0:
        # Converting an integer is slow on a GPU. These bits are those of the float 2^15 + integer.
        shifted = ((stored.to(tl.uint32) << 8) | 0x47000000).to(tl.float32, bitcast=True)
        stored = (shifted - (32768 + (2**BITS - 1) / 2)).to(tl.bfloat16)
    return stored


@triton.jit
def add_matmul(total: tl.tensor, x: tl.tensor, slots: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Compute ``total + x @ slots``, summed in float32, for ``slots`` from ``load_slots``."""
    high = x.to(slots.dtype)
    total = tl.dot(high, slots, total, input_precision="ieee")
    if BITS != 0:  # x is float32, and large along outliers: a second term keeps 16 of its bits
        low = (x - high.to(tl.float32)).to(slots.dtype)
        total = tl.dot(low, slots, total, input_precision="ieee")
    return total


@triton.jit
def load_queries(inputs: ScoreInputs, tile: Tile, VARIANT: tl.constexpr) -> tl.tuple:
    """Load a tile's queries, as pieces whose channels are in the order of the keys'."""
    WIDTH: tl.constexpr = VARIANT.key_width
    PIECE: tl.constexpr = VARIANT.key_piece
    own = inputs.query + tile.place[:, None] * WIDTH
    pieces = ()
    for first in tl.static_range(0, WIDTH, PIECE):
        if VARIANT.bits == 4:
            channel = (first // 2 + tl.arange(0, PIECE // 2))[None, :]
            exists = tile.is_real[:, None] & (channel < WIDTH // 2)
            first_half = tl.load(own + channel, exists, 0.0)
            piece = tl.interleave(first_half, tl.load(own + WIDTH // 2 + channel, exists, 0.0))
        else:
            channel = (first + tl.arange(0, PIECE))[None, :]
            piece = tl.load(own + channel, tile.is_real[:, None] & (channel < WIDTH), 0.0)
        pieces = pieces + (piece,)  # noqa: RUF005 (Triton cannot unpack)
    return pieces


@triton.jit
def score_block(
    inputs: ScoreInputs,
    tables: tl.tuple,
    queries: tl.tuple,
    tile: Tile,
    block: Block,
    scale: tl.tensor,
    VARIANT: tl.constexpr,
    SCORE_FUNCTION: tl.constexpr,
) -> tl.tensor:
    """Compute the softmax's input, [queries, slots], as ``ops.attention.attend`` defines it."""
    WIDTH: tl.constexpr = VARIANT.key_width
    PIECE: tl.constexpr = VARIANT.key_piece
    scores = tl.zeros([tile.place.shape[0], block.number.shape[0]], tl.float32)
    for first in tl.static_range(0, WIDTH, PIECE):
        keys = load_slots(inputs.keys, block, first, WIDTH, PIECE, VARIANT.bits)
        scores = add_matmul(scores, queries[first // PIECE], tl.trans(keys), VARIANT.bits)
    if VARIANT.bits != 0:
        scales = tl.load(inputs.key_scales + block.start_in_run + block.number, block.is_real, 0.0)
        scores *= scales.to(tl.float32)[None, :]
    if inputs.outliers is not None:
        scores = _add_outliers(scores, inputs, tile, block, VARIANT.outliers)
    if inputs.residual_dots is not None:
        scores = _add_residuals(scores, inputs, tile, block)
    scores *= scale

    query = tile.position[:, None]
    key = block.position[None, :]
    if SCORE_FUNCTION is not None:
        head = tile.head[:, None].to(tl.int64)
        scores = SCORE_FUNCTION(scores, query.to(tl.int64), key.to(tl.int64), head, tables)
        scores = tl.where(scores < HIDDEN, HIDDEN, scores)
    if inputs.bias is not None:
        bias = tl.load(inputs.bias + block.start_in_all + block.number, block.is_real, 0.0)
        scores += bias[None, :]
    is_visible = key <= query
    if VARIANT.window != 0:
        is_visible &= key > query - VARIANT.window
    if VARIANT.span != 0:
        is_visible &= key >= query - query % VARIANT.span
    # A slot that the mask hides ranks below one that the formula hides.
    unseen = tl.where(block.is_real, 2 * HIDDEN, float("-inf"))
    return tl.where(is_visible & block.is_real[None, :], scores, unseen[None, :])


@triton.jit
def _add_residuals(scores: tl.tensor, inputs: ScoreInputs, tile: Tile, block: Block) -> tl.tensor:
    if tl.max(block.position, 0) > tile.step_start - RECENT:  # which holds for few blocks
        age = tile.position[:, None] - block.position[None, :]
        is_recent = (age >= 0) & (age < RECENT) & tile.is_real[:, None]
        newest = inputs.residual_dots + tile.place * RECENT + (RECENT - 1)
        scores += tl.load(newest[:, None] - age, is_recent, 0.0)
    return scores


@triton.jit
def _add_outliers(
    scores: tl.tensor, inputs: ScoreInputs, tile: Tile, block: Block, COUNT: tl.constexpr
) -> tl.tensor:
    of_queries = inputs.outlier_dots + tile.place * COUNT
    of_keys = inputs.outliers + (block.start_in_all + block.number) * COUNT
    for channel in tl.static_range(COUNT):  # Triton does not prefetch for a loop with an inner one
        query = tl.load(of_queries + channel, tile.is_real, 0.0)
        key = tl.load(of_keys + channel, block.is_real, 0.0)
        scores += query[:, None] * key[None, :]
    return scores
