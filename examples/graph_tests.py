"""Regression tests of your own model's graph. The first time, and after a wanted change:

python examples/graph_tests.py --renew
"""

import sys
from pathlib import Path

import torch
from torch import nn

import sh_compile
from sh_compile.testing import assert_parity, assert_snapshot, watch_passes

WINDOW = 16


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(50, 8)
        self.qkv = nn.Linear(8, 24)
        self.head = nn.Linear(8, 50)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        at = torch.arange(ids.shape[1])
        hidden = (at > at[:, None]) | (at <= at[:, None] - WINDOW)
        scores = (q @ k.mT / 4).masked_fill(hidden, -torch.inf)
        return self.head(scores.softmax(-1) @ v)


model = Decoder()
with watch_passes() as passes:
    lm = sh_compile.transform(model, budget=32, backend="eager")

# The numbers are the original's, and the whole graph is the one that was reviewed.
assert_parity(model, lm)
assert_snapshot(lm, Path(__file__).with_name("graph.txt"), renew="--renew" in sys.argv)

# One pass has done what the model relies on.
assert "softmax(" in passes["match_attention"].before
assert "softmax(" not in passes["match_attention"].after
print(passes["lift_masks"].diff)
