"""Learned sparse attention: an indexer rates the keys, and a query attends only to the best.

    rating(query, key) = sum over the indexer's heads of weight * relu(index query . index key)

Each aligned *run* of tokens has one index key, which is known at its last token. A query takes the
``selected`` best tokens of the finished runs, the oldest among equals, and all of the unfinished
run. Where each token has an index key of its own, the runs are of one token.

Shapes are as in ``attention.py``, with I heads of width D in the indexer.
"""

import math

import torch
from torch import Tensor

from . import as_node


def _rate(queries: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """Rate keys [..., S, D] for queries [..., T, I, D] with weights [..., T, I, 1]: [..., T, S]."""
    dtype = torch.promote_types(queries.dtype, torch.float32)
    dots = queries.to(dtype).flatten(-3, -2) @ keys.to(dtype).mT
    by_head = dots.relu().unflatten(-2, queries.shape[-3:-1])
    return (weights.to(dtype).mT @ by_head).squeeze(-2)


def _choose(ratings: Tensor, query: Tensor, key: Tensor, selected: int, run: int) -> Tensor:
    """Tell which keys [..., S] each query takes. Later keys are left to the causal mask.

    The indices of the top-k are not used, only its values: libraries order ties differently, and
    the ReLU makes many ties.
    """
    unfinished = key >= query + 1 - (query + 1) % run
    ratings = torch.where(unfinished, -math.inf, ratings)
    spare = ratings.new_full((*ratings.shape[:-1], selected), -math.inf)  # if there are too few
    threshold = torch.cat([ratings, spare], -1).topk(selected).values[..., -1:]
    above = ratings > threshold
    tied = ratings == threshold
    room = selected - above.int().sum(-1, keepdim=True, dtype=torch.int32)
    return unfinished | above | (tied & (tied.int().cumsum(-1, dtype=torch.int32) <= room))


def _last_of_run(positions: Tensor, run: int) -> Tensor:
    return positions - positions % run + (run - 1)


def _best_keys(ratings: Tensor, counts: Tensor, selected: int, run: int) -> Tensor:
    """Tell which keys each query takes, from ratings [..., N, N] of the run ending at each token.

    ``counts`` [B, N + 1] has the model's numbers of real tokens before each place, for the passes
    to check: the result holds if there is no padding.
    """
    at = torch.arange(ratings.shape[-1], device=ratings.device)
    of_runs = ratings[..., _last_of_run(at, run).clamp_max(len(at) - 1)]
    return _choose(of_runs, at[:, None], at, selected, run)


def _ending_runs(x: Tensor, run: int) -> Tensor:
    """Give each token of [B, N, W] the run that ends there, [B, N, run, W], with zeros before 0."""
    return torch.nn.functional.pad(x, (0, 0, run - 1, 0)).unfold(1, run, 1).mT


# What capture leaves for `match_indexers`.
BEST_KEYS = as_node("best_keys", _best_keys, lambda x, *_: x.new_empty(x.shape, dtype=torch.bool))
ENDING_RUNS = as_node(
    "ending_runs", _ending_runs, lambda x, run: x.new_empty(*x.shape[:2], run, x.shape[2])
)


def indexer(queries: Tensor, keys: Tensor, weights: Tensor, *, selected: int, run: int) -> Tensor:
    """Select keys [N, N] from a whole sequence's [N, I, D], [N, 1, D] and weights [N, I, 1]."""
    counts = torch.arange(len(keys) + 1)[None]
    return _best_keys(_rate(queries, keys[:, 0], weights), counts, selected, run)


def write_index_keys(
    state: Tensor, new: Tensor, positions: Tensor, start: Tensor, count: Tensor, run: int
) -> Tensor:
    """Update the index keys ``state`` [B, H, S, D] with a step's ``new`` [N, 1, D].

    Each cache slot whose run gets tokens in this step takes the key of the newest such token. So
    every slot holds its run's key, whichever other slots of the run are evicted.
    """
    rows = start.shape[0]
    positions = positions.long()
    start = start[:, None, None]
    count = count[:, None, None]
    column = torch.minimum(_last_of_run(positions, run) - start, count - 1)
    is_written = (column >= 0) & (positions < start + count)
    by_row = new.to(state.dtype).reshape(rows, -1, new.shape[2])
    firsts = torch.arange(rows, device=new.device)[:, None, None] * by_row.shape[1]
    newest = torch.embedding(by_row.flatten(0, 1), firsts + column.clamp_min(0))
    return torch.where(is_written[..., None], newest, state)


def select_slots(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    query_positions: Tensor,
    key_positions: Tensor,
    selected: int,
    run: int,
) -> Tensor:
    """Select the cache slots [B, H, 1, T, S] that a step's queries take, in each head apart."""
    rows, tokens = query_positions.shape
    queries, weights = (x.reshape(rows, 1, tokens, *x.shape[1:]) for x in (queries, weights))
    query = query_positions[:, None, :, None]
    key = key_positions[:, :, None, :].long()
    ratings = _rate(queries, keys, weights)
    if run > 1:  # a matmul may round equal keys apart, which would decide where a run is cut
        ratings = ratings.gather(3, _first_slots(_last_of_run(key, run), run).expand_as(ratings))
    return _choose(ratings, query, key, selected, run)[:, :, None]


def _first_slots(ends: Tensor, run: int) -> Tensor:
    """Find the first slot of each slot's run, from ``ends`` [..., S]. A run's slots adjoin."""
    first = slot = torch.arange(ends.shape[-1], device=ends.device)
    for back in range(1, run):
        earlier = (slot - back).clamp_min(0)
        first = torch.where(ends.index_select(-1, earlier) == ends, earlier, first)
    return first
