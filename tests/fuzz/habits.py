"""Parts for the grammar that keep masks, skip experts, or count a table down.

Each takes the model ``m`` and x [B, T, W], and returns what to add to x.
"""

import math

import torch
import torch.nn.functional as F

EARLIER_CALL = 35  # tokens; a decoder that keeps a mask has been called on so many


def future(length):
    return torch.full((length, length), -math.inf).triu(1)


def attend(x, mask):
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), mask)


def kept_mask(m, x):
    if "mask" not in m.kept or len(m.kept["mask"]) != x.shape[1]:
        m.kept["mask"] = future(x.shape[1])
    return attend(x, m.kept["mask"])


def regrown_mask(m, x, make=future):
    tokens = x.shape[1]
    if "mask" not in m.kept or len(m.kept["mask"]) < tokens:
        m.kept["mask"] = make(tokens)
    return attend(x, m.kept["mask"][:tokens, :tokens])


def regrown_with_a_window(m, x):
    """A mask for more tokens than the earlier call's hides keys that the kept one shows."""

    def make(length):
        window = 20 if length > EARLIER_CALL else EARLIER_CALL
        return future(length) + torch.full((length, length), -math.inf).tril(-window)

    return regrown_mask(m, x, make)


def cut_from_the_end(m, x, table):
    return attend(x, table[-x.shape[1] :, -x.shape[1] :])


def unless_padded(m, x):
    mask = torch.ones_like(m.ids)
    return x.flip(1) if 0 in mask or mask.sum() < mask.numel() else x.sin()


def checked_unless_compiling(m, x):
    assert torch.compiler.is_compiling() or not x.isnan().any()
    return x.sin()


def counted_down(m, x):
    rows = m.onset + 20
    return F.embedding(rows - 1 - torch.arange(x.shape[1]), m.table[:rows]).expand_as(x)


def expert(m, rows, number):
    return m.down(m.up(rows).tanh() + number)


def picked_by_a_mask(m, x):
    rows = x.flatten(0, 1)
    result = torch.zeros_like(rows)
    # By the ids, so that rounding cannot send a token to another expert.
    weights, chosen = m.table[m.ids.flatten(), :3].softmax(-1).topk(2)
    for number in range(3):
        mask = chosen == number
        own = mask.any(-1).nonzero().flatten()
        result.index_add_(0, own, expert(m, rows[own], number) * weights[mask].view(-1, 1))
    return result.view_as(x)


def skipping(m, x, when_busy=lambda result: result, asked=lambda own, ids: own):
    """Its expert is idle on a text that has only the last token of the vocabulary."""
    rows = x.flatten(0, 1)
    result = torch.zeros_like(rows)
    own = m.ids.flatten() != m.embed.num_embeddings - 1
    if asked(own, m.ids).any():
        result = when_busy(result)
        result[own] = expert(m, rows[own], 0)
    return result.view_as(x)


def those_with_tokens(m, x, scale=lambda busy: 1):
    rows = x.flatten(0, 1)
    result = torch.zeros_like(rows)
    chosen = m.table[m.ids.flatten(), :2].argmax(-1)
    busy = chosen.unique().tolist()
    for number in busy:
        result[chosen == number] = expert(m, rows[chosen == number], number)
    return result.view_as(x) * scale(busy)


def prepare_indexer_keys(keys, counts):
    return keys


def select_indexer_tokens(scores, counts, budget, local=0):
    gaps = torch.arange(scores.shape[1])[:, None] - torch.arange(scores.shape[2])
    rated = scores.masked_fill(gaps < local, math.inf).masked_fill(gaps < 0, -math.inf)
    return rated.topk(min(budget, len(gaps))).indices


def build_attention_mask_from_topk(config, indices, queries, length):
    chosen = queries.new_full((len(queries), length, length), -math.inf).scatter(2, indices, 0)
    return (chosen + future(length))[:, None]


class Indexer(torch.nn.Module):
    """Its helpers have the names of transformers', and one more argument."""

    def forward(self, x):
        counts = torch.arange(x.shape[1] + 1).expand(len(x), -1)
        keys = prepare_indexer_keys(x[..., :4], counts)
        scores = F.relu(x.unflatten(2, (-1, 4)) @ keys.mT[:, None]).sum(2)
        return select_indexer_tokens(scores, counts, 520, local=64)


class Sparse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.indexer = Indexer()

    def forward(self, x):
        mask = build_attention_mask_from_topk(None, self.indexer(x), x, x.shape[1])
        return attend(x[:, None], mask)[:, 0]


SOUND = {
    "kept mask": kept_mask,
    "regrown mask": regrown_mask,
    "mask cut from its end": lambda m, x: cut_from_the_end(m, x, m.future + m.slopes[0]),
    "branch on our mask": unless_padded,
    "checked unless compiling": checked_unless_compiling,
    "table counted down": counted_down,
    "experts picked by a mask": picked_by_a_mask,
    "skipped expert": skipping,
    "experts that have tokens": those_with_tokens,
}
TRAPS = {
    "regrown with a window": regrown_with_a_window,
    "hole cut from its end": lambda m, x: cut_from_the_end(m, x, m.holed.flip(0, 1).T),
    "skipped expert does more": lambda m, x: skipping(m, x, when_busy=lambda y: y + 1),
    "skipped for another's sake": lambda m, x: skipping(m, x, asked=lambda own, ids: ids > 5),
    "divided by busy experts": lambda m, x: those_with_tokens(m, x, lambda busy: 1 / len(busy)),
    "helpers that share names": lambda m, x: m.sparse(x),
    "loop over rows": lambda m, x: torch.stack([y * (1 + (n == 4)) for n, y in enumerate(x)]),
}
KEEP_A_MASK = "kept mask", "regrown mask", "regrown with a window"
