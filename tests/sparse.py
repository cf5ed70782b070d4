"""Learned sparse attention with transformers' helpers, and a slow reference for its choices."""

import types

import torch
import torch.nn.functional as F
from torch import nn
from transformers.masking_utils import build_attention_mask_from_topk
from transformers.models.qwen4.modeling_qwen4 import (
    prepare_compression_groups,
    select_compression_indices,
)

from . import plain

INDEX_HEADS, INDEX_WIDTH, SELECTED = 2, 6, 7  # so few heads that the ReLU makes many ties
CONFIG = types.SimpleNamespace(_attn_implementation="eager")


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
        mask = build_attention_mask_from_topk(CONFIG, self.indexer(x), q, x.shape[1])
        mask = mask if self.mask is None else self.mask(mask, plain.distances(q))
        return self.out(
            plain.merged(F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True))
        )


def decoder(run=1, layers=2, **how):
    torch.manual_seed(0)
    return plain.Decoder(lambda: Sparse(run, **how), layers, learned=False)
