"""Decoders that have no cache code, with attention spelled in many ways."""

import math

import einops
import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 50
WIDTH = 32
HEADS = 4
POSITIONS = 512
HEAD = WIDTH // HEADS


def heads(x, count=HEADS):
    return x.view(*x.shape[:2], count, -1).transpose(1, 2)


def merged(x):
    return x.transpose(1, 2).reshape(x.shape[0], x.shape[2], WIDTH)


class Attention(nn.Module):
    """A fused qkv around ``attend(q, k, v)``, on [batch, heads, tokens, width]."""

    def __init__(self, attend=None):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        if attend is not None:
            self.attend = attend

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        return self.out(merged(self.attend(*map(heads, self.qkv(x).split(WIDTH, -1)))))


class Tril(Attention):
    """A mask in a buffer, and a softmax written out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(1, 1, POSITIONS, POSITIONS).tril())

    def attend(self, q, k, v):
        tokens = q.shape[2]
        scores = q @ k.transpose(-2, -1) / math.sqrt(HEAD)
        scores = scores.masked_fill(self.mask[:, :, :tokens, :tokens] == 0, float("-inf"))
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True) @ v


class Rotary(nn.Module):
    """Grouped queries, and RoPE from a sliced table."""

    def __init__(self, kv_heads=2):
        super().__init__()
        self.kv_heads = kv_heads
        self.q = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.k = nn.Linear(WIDTH, kv_heads * HEAD)
        self.v = nn.Linear(WIDTH, kv_heads * HEAD)
        angles = torch.arange(POSITIONS)[:, None] * 100 ** -torch.linspace(0, 1, HEAD // 2)
        self.register_buffer("table", torch.stack([angles.cos(), angles.sin()], -1))

    def rotate(self, x):
        cos, sin = self.table[: x.shape[2]].unbind(-1)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    def project(self, x):
        k = heads(self.k(x), self.kv_heads)
        v = heads(self.v(x), self.kv_heads)
        return self.rotate(heads(self.q(x))), self.rotate(k), v

    def attend(self, q, k, v):
        k, v = (x.repeat_interleave(HEADS // self.kv_heads, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def forward(self, x):
        return self.out(merged(self.attend(*self.project(x))))


def distances(q):
    """Query position less key position, [tokens, tokens]."""
    at = torch.arange(q.shape[-2], device=q.device)
    return at[:, None] - at


def masked(visible):
    """Attention under the mask ``visible(distances)``."""
    return lambda: Attention(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, visible(distances(q)))
    )


def windowed(size):
    return masked(lambda distance: (distance >= 0) & (distance < size))


def scored(change):
    """Causal attention with ``change(scores, distances)`` before the softmax."""

    def attend(q, k, v):
        scores = change(q @ k.mT, distances(q))
        return scores.masked_fill(distances(q) < 0, -math.inf).softmax(-1) @ v

    return lambda: Attention(attend)


class Einops(Attention):
    def forward(self, x):
        q, k, v = einops.rearrange(self.qkv(x), "b t (n h d) -> n b t h d", n=3, h=HEADS)
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * HEAD**-0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -torch.finfo(x.dtype).max).softmax(-1)
        mixed = torch.einsum("bhij,bjhd->bihd", weights, v)
        return self.out(einops.rearrange(mixed, "b t h d -> b t (h d)"))


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)

    def forward(self, x):
        x = x.transpose(0, 1)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[0])
        return self.attention(x, x, x, attn_mask=mask)[0].transpose(0, 1)


class EncoderStack(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, batch_first=True)
        self.stack = nn.TransformerEncoder(layer, 2)
        self.causal = causal

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.stack(x, mask if self.causal else None)


class Block(nn.Module):
    def __init__(self, mixer):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mixer = mixer
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.mixer(self.norm(x))
        return x + self.down(F.gelu(self.up(x)))


class Decoder(nn.Module):
    """``before`` and ``after`` change the hidden states on either side of the blocks."""

    def __init__(self, mixer=Attention, layers=2, learned=True, before=None, after=None):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.positions = nn.Embedding(POSITIONS, WIDTH) if learned else None
        self.blocks = nn.Sequential(*(Block(mixer()) for _ in range(layers)))
        self.before = before or nn.Identity()
        self.after = after or nn.Identity()
        with torch.no_grad():  # sharp attention, so that a wrong key shows in the logits
            for weight in self.blocks.parameters():
                weight *= 2.5 if weight.ndim == 2 else 1
        self.eval()

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.positions is not None:
            x = x + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.after(self.blocks(self.before(x))))


class Experts(nn.Module):
    """Each token goes to one of three, whose weights are gathered as transformers does it."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.weights = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x):
        rows = x.flatten(0, 1)
        chosen = self.weights[self.router(rows).argmax(-1)]
        return x + torch.bmm(rows[:, None], chosen).view_as(x)


class Latent(nn.Module):
    """Keys and values that are expanded from one small vector."""

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, 6)
        self.up = nn.Linear(6, 2 * WIDTH, bias=False)

    def forward(self, x):
        k, v = heads(self.up(self.down(x))).split(HEAD, -1)
        return self.out(
            merged(F.scaled_dot_product_attention(heads(self.q(x)), k, v, is_causal=True))
        )


def nano(**options):
    return Decoder(Tril, **options)


def rotary(**options):
    return Decoder(Rotary, learned=False, **options)
