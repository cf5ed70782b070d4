"""The least hybrid: one layer of attention, and one that keeps its state in transformers' cache."""

from types import SimpleNamespace

import torch
import transformers
from torch import nn

from .plain import VOCAB, WIDTH, Attention


class ShiftCache(transformers.Cache):
    def __init__(self):
        super().__init__(layers=[SimpleNamespace(conv_states=None)])

    def update_conv_state(self, last):
        previous = self.layers[0].conv_states
        self.layers[0].conv_states = last
        return torch.zeros_like(last) if previous is None else previous


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.into = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        x = self.into(x)
        first = torch.zeros_like(x[:, :1]) if cache is None else cache.update_conv_state(x[:, -1:])
        return self.out(x + (first if x.shape[1] == 1 else torch.cat([first, x[:, :-1]], 1)))


class Hybrid(transformers.PreTrainedModel):
    _is_stateful = True

    def __init__(self):
        super().__init__(transformers.PreTrainedConfig())
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.shift = Shift()
        self.attention = Attention()

    def forward(self, tokens, use_cache=False):
        x = self.shift(self.embed(tokens), ShiftCache() if use_cache else None)
        return self.head(x + self.attention(x))
