"""Learned sparse attention by transformers' conventions, with slow helpers of our own."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from . import plain

INDEX_HEADS, INDEX_WIDTH, SELECTED = 2, 6, 7  # so few heads that the ReLU makes many ties


def prepare_compression_groups(states, counts, group_size):
    whole = states.shape[1] // group_size * group_size
    return states[:, :whole].unflatten(1, (-1, group_size)), None


def select_compression_indices(scores, counts, budget, group_size):
    """Lists of positions, for each row and query."""

    def taken(ratings, query):
        finished = (query + 1) // group_size
        best = ratings[:finished].topk(min(budget // group_size, finished)).indices.tolist()
        keys = [run * group_size + i for run in (*best, finished) for i in range(group_size)]
        return [key for key in keys if key <= query]

    return [[taken(ratings, query) for query, ratings in enumerate(row)] for row in scores]


def build_attention_mask_from_topk(config, indices, query_states, length):
    places = [(r, q, k) for r, row in enumerate(indices) for q, ks in enumerate(row) for k in ks]
    mask = query_states.new_full((len(indices), length, length), -math.inf)
    mask[torch.tensor(places).unbind(1)] = 0
    return mask[:, None]


class Indexer(nn.Module):
    def __init__(self, run, activation=F.relu, change=None, counts=None):
        super().__init__()
        self.run = run
        self.activation = activation
        self.change = change
        self.counts = counts
        self.q = nn.Linear(plain.WIDTH, INDEX_HEADS * INDEX_WIDTH)
        self.k = nn.Linear(plain.WIDTH, INDEX_WIDTH)
        self.w = nn.Linear(plain.WIDTH, INDEX_HEADS)

    def keys(self, x):
        """They know their positions, or rounding would choose among those of equal tokens."""
        return self.k(x) + torch.arange(x.shape[-2])[:, None].to(x.dtype).sin()

    def pool(self, runs):
        return runs.mean(-2) - runs[..., 0, :] / 2

    def forward(self, x):
        counts = torch.arange(x.shape[1] + 1).expand(x.shape[0], -1)
        counts = counts if self.counts is None else self.counts(counts, x)
        keys = self.pool(prepare_compression_groups(self.keys(x), counts, self.run)[0])
        keys = keys if self.change is None else self.change(keys)
        products = self.q(x).unflatten(2, (INDEX_HEADS, -1)) @ keys.mT[:, None]
        ratings = (self.w(x)[:, :, None] @ self.activation(products / 4)).squeeze(2)
        return select_compression_indices(ratings, counts, SELECTED, self.run)

    def on_slots(self, x):
        """``reads(query, positions)`` for one row: which of a head's tokens the query takes."""
        q = self.q(x).unflatten(1, (INDEX_HEADS, -1))
        k = self.keys(x)
        w = self.w(x)

        def reads(query, positions):
            def rating(position):
                first = position - position % self.run
                return float(w[query] @ (q[query] @ self.pool(k[first : first + self.run])).relu())

            finished = [p for p in positions if p // self.run < (query + 1) // self.run]
            best = sorted(finished, key=lambda p: -rating(p))[: SELECTED // self.run * self.run]
            return [p in best or p not in finished for p in positions]

        return reads


class Sparse(plain.Rotary):
    def __init__(self, run=1, mask=None, **how):
        super().__init__()
        self.indexer = Indexer(run, **how)
        self.mask = mask

    def forward(self, x):
        q, k, v = self.project(x)
        mask = build_attention_mask_from_topk(None, self.indexer(x), q, x.shape[1])
        mask = mask if self.mask is None else self.mask(mask, plain.distances(q))
        return self.out(
            plain.merged(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
        )


def decoder(run=1, layers=2, **how):
    torch.manual_seed(0)
    return plain.Decoder(lambda: Sparse(run, **how), layers, learned=False)
