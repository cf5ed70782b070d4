"""A module without cache code, and an eviction policy of your own."""

import math

import torch
from torch import nn

import sh_compile
from sh_compile.policies import Policy, Slots


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(100, 64)
        self.positions = nn.Embedding(1024, 64)
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True)
        self.head = nn.Linear(64, 100)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(x + self.attention(x, x, x, attn_mask=mask)[0])


class Contribution(Policy):
    """Keep the newest tokens, and those whose values have added most to the output."""

    def importance(self, slots: Slots) -> torch.Tensor:
        added = slots.tally[..., 0] * slots.values.norm(dim=-1)
        return torch.where(slots.positions >= slots.seen - 8, math.inf, added)


model = Decoder()
lm = sh_compile.transform(model, budget=32, policy=Contribution(), backend="eager")
sh_compile.testing.assert_parity(model, lm)

cache = lm(torch.randint(100, (1, 200))).cache
print("the first head keeps", cache.positions(0)[0, 0].tolist())
