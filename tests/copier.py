"""A decoder with one retrieval head, which is wired by hand: it copies what followed a token.

Each of the first ``WORDS`` ids has a synonym, ``id + WORDS``. The head takes the two for the same,
but their embeddings are unlike. So only a search by attention can answer a question in synonyms.
"""

import torch
from torch import nn
from torch.nn import functional

WORDS = 1024
END = 0
MEANING = 18  # the channels of an embedding that synonyms share
HEAD = MEANING + 2  # the last two are rotated by the position
WIDTH = 128
POSITIONS = 512


class Copier(nn.Module):
    def __init__(self):
        super().__init__()
        random = torch.Generator().manual_seed(0)
        meanings = functional.normalize(torch.randn(WORDS, MEANING, generator=random), dim=1)
        spellings = torch.randn(2 * WORDS, WIDTH - MEANING, generator=random) / 4
        self.embed = nn.Embedding.from_pretrained(torch.cat([meanings.repeat(2, 1), spellings], 1))
        self.register_buffer("angles", torch.arange(POSITIONS) / 7)
        # Head 0 attends at random, and nothing reads it.
        self.query, self.key, self.value = (nn.Linear(WIDTH, 2 * HEAD, False) for _ in range(3))
        self.out = nn.Linear(2 * HEAD, 2 * WORDS, False)
        with torch.no_grad():
            for layer, size in ((self.query, 250), (self.key, 1), (self.value, 1)):
                layer.weight.copy_(torch.randn(2 * HEAD, WIDTH, generator=random) / 20)
                layer.weight[HEAD : HEAD + MEANING] = size * torch.eye(MEANING, WIDTH)
            self.out.weight.zero_()
            self.out.weight[:WORDS, HEAD : HEAD + MEANING] = 20 * meanings

    def forward(self, ids):
        x = self.embed(ids)
        before = functional.pad(x, (0, 0, 1, 0))[:, :-1]
        q, k, v = (
            projected.unflatten(-1, (2, HEAD)).transpose(1, 2)
            for projected in (self.query(x), self.key(before), self.value(x))
        )
        angles = self.angles[: ids.shape[1], None]
        mixed = functional.scaled_dot_product_attention(
            rotated(q, angles), rotated(k, angles), v, is_causal=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))


def rotated(x, angles):
    plain, a, b = x.split([MEANING, 1, 1], -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([plain, a * cos - b * sin, a * sin + b * cos], -1)


def words(seed=0):
    """All words but ``END`` in a random order, so that each has one successor."""
    return 1 + torch.randperm(WORDS - 1, generator=torch.Generator().manual_seed(seed))


def synonyms(ids):
    return ids + WORDS
