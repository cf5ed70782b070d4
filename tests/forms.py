"""Forms that public decoders have, each in a small decoder of our own."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .plain import HEAD, HEADS, POSITIONS, WIDTH, Attention, Decoder, distances

SLOPES = torch.tensor([0.3, 0.1, 0.03, 0.01])


def with_attention(attend):
    return lambda: Decoder(lambda: Attention(attend), layers=1)


def with_mixer(build):
    return lambda: Decoder(build, layers=1)


def with_before(build):
    return lambda: Decoder(layers=1, before=build())


def newest_angles(q, k, v):
    count = q.shape[2]
    angles = (torch.arange(count)[:, None] * torch.linspace(0.05, 0.9, HEAD))[-count:]
    return F.scaled_dot_product_attention(q * angles.cos(), k * angles.sin(), v, is_causal=True)


class StoredBias(Attention):
    def __init__(self, ahead=0):
        super().__init__()
        gaps = distances(torch.empty(POSITIONS, 1))
        self.register_buffer("mask", torch.where(gaps < -ahead, torch.finfo().min, 0.0))
        self.register_buffer("alibi", -SLOPES[:, None, None] * gaps.abs())

    def attend(self, q, k, v):
        count = q.shape[2]
        return F.scaled_dot_product_attention(q, k, v, (self.mask + self.alibi)[:, :count, :count])


class ChecksItsTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(POSITIONS, WIDTH) + 1)
        self.register_buffer("gains", torch.tensor([2.0, 3.0]))

    def forward(self, x):
        if (self.table[0] == 0).any():
            return x
        return x * self.gains.tolist()[int(self.gains.argmax())] + self.table[: x.shape[1]]


class Experts(nn.Module):
    """``loop(self, rows, weights, chosen)`` sends each row to two of four."""

    def __init__(self, loop):
        super().__init__()
        self.loop = loop
        self.router = nn.Linear(WIDTH, 4)
        layers = ((nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH)) for _ in range(4))
        self.experts = nn.ModuleList(nn.Sequential(*each) for each in layers)

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        return x + 9 * self.loop(self, rows, weights, chosen).view_as(x)


def by_where(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        row, slot = torch.where((chosen[..., None] == torch.arange(4))[..., number])
        result[row] += weights[row, slot, None] * expert(rows[row])
    return result


def by_mask(m, rows, weights, chosen):
    twice = rows.repeat_interleave(2, 0)
    flat = chosen.flatten()
    result = torch.zeros_like(twice)
    for number, expert in enumerate(m.experts):
        result[flat == number] = expert(twice[flat == number])
    return (result.view(-1, 2, WIDTH) * weights[..., None]).sum(1)


def by_those_hit(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    hot = F.one_hot(chosen, 4).permute(2, 1, 0)
    for number in (hot.sum((1, 2)) > 0).nonzero():
        slot, row = torch.where(hot[number[0]])
        result.index_add_(0, row, m.experts[number[0]](rows[row]) * weights[row, slot, None])
    return result


def skipping_the_idle(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number in chosen.unique().tolist():
        if not (is_its := chosen == number).any():
            continue
        row = is_its.any(1).nonzero().squeeze(1)
        if row.numel():
            share = (weights * is_its).index_select(0, row).sum(1, keepdim=True)
            result.index_add_(0, row, share * m.experts[number](rows.index_select(0, row)))
    return result


def in_groups(m, rows, counts):
    groups = rows.split(counts.tolist())
    return torch.cat([expert(x) for expert, x in zip(m.experts, groups, strict=True)])


def counted(chosen):
    return torch.zeros(len(chosen), 4).scatter(1, chosen, 1).long().sum(0)


def by_sorting(m, rows, weights, chosen, count=counted, then=lambda y: y):
    order = chosen.flatten().sort().indices
    y = then(in_groups(m, rows[order // 2], count(chosen))) * weights.flatten()[order, None]
    return torch.zeros_like(rows).index_add(0, order // 2, y)


def by_sorting_copies(m, rows, weights, chosen):
    twice = rows.repeat_interleave(2, 0)
    order = chosen.flatten().argsort(stable=True)
    result = torch.empty_like(twice)
    result[order] = in_groups(m, twice.index_select(0, order), F.one_hot(chosen, 4).sum((0, 1)))
    return (result.view(-1, 2, WIDTH) * weights[..., None]).sum(1)


class Adapters(nn.Module):
    """``choose`` gives each row of a batch one of two."""

    def __init__(self, choose=lambda x: torch.ones(len(x))):
        super().__init__()
        self.choose = choose
        self.each = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x):
        result = torch.zeros_like(x)
        chosen = self.choose(x)
        for number, adapter in enumerate(self.each):
            result[chosen == number] = adapter(x[chosen == number])
        return result


def asserts_its_lengths(x):
    assert (x[..., 0] != 0).sum(1).max().item() <= x.shape[1]
    return x


def masked_where_zero(q, k, v):
    return (q @ k.mT).masked_fill((distances(q) >= 0) == 0, -math.inf).softmax(-1) @ v


def flex_with_a_score(q, k, v):
    def score(s, b, h, i, j):
        return torch.where(j <= i, s - SLOPES[h] * (i - j), -math.inf)

    return flex_attention(q, k, v, score)


def flex_with_a_mask(q, k, v):
    count = q.shape[2]
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 70), 1, 1, count, count, "cpu")
    return flex_attention(q, k[:, :2], v[:, :2], block_mask=mask, enable_gqa=True)


def smear(x):
    return torch.cat([x[:, :1], x[:, 1:] + x[:, 1:, :1].sigmoid() * x[:, :-1]], 1)


class Convolution(nn.Conv1d):
    def __init__(self, groups):
        super().__init__(WIDTH, WIDTH, 4, padding=3, groups=groups)

    def forward(self, x):
        return x + super().forward(x.mT)[..., : x.shape[1]].mT


class Memory(Attention):
    """Three learned keys. With a window, queries leave them behind."""

    def __init__(self, window=math.inf, spelled_out=False):
        super().__init__()
        self.memory = nn.Parameter(torch.randn(2, 2, 3, HEAD))
        self.window = window
        self.spelled_out = spelled_out

    def attend(self, q, k, v):
        pairs = zip(self.memory, (k, v), strict=True)
        k, v = (torch.cat([m.expand(len(x), -1, -1, -1), x[:, :2]], 2) for m, x in pairs)
        k, v = (x.repeat_interleave(HEADS // 2, 1) for x in (F.normalize(k, dim=-1), v))
        if not self.spelled_out:
            return F.scaled_dot_product_attention(
                q, k, v, F.pad(distances(q) >= 0, (3, 0), value=1)
            )
        gaps = torch.arange(q.shape[2])[:, None] + 3 - torch.arange(k.shape[2])
        scores = q @ k.mT - SLOPES[:, None, None] * gaps
        return scores.masked_fill((gaps < 0) | (gaps >= self.window), -math.inf).softmax(-1) @ v


def shortcut(up_to, window):
    def attend(q, k, v):
        if q.shape[2] <= up_to:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.scaled_dot_product_attention(
            q, k, v, (distances(q) >= 0) & (distances(q) < window)
        )

    return with_attention(attend)


LOOPS = by_where, by_mask, by_those_hit, skipping_the_idle, by_sorting, by_sorting_copies
FORMS = {
    "a slice that changes nothing": with_attention(newest_angles),
    "summed tables": with_mixer(StoredBias),
    "tests on constants": with_before(ChecksItsTable),
    **{f"experts {f.__name__}": with_before(lambda f=f: Experts(f)) for f in LOOPS},
    "rows chosen by a constant": with_before(Adapters),
    "an assertion that always holds": with_before(lambda: asserts_its_lengths),
    "a mask compared with zero": with_attention(masked_where_zero),
    "flex with a score": with_attention(flex_with_a_score),
    "flex with a mask": with_attention(flex_with_a_mask),
    "the previous token": with_before(lambda: smear),
    "a depthwise convolution": with_before(lambda: Convolution(WIDTH)),
    "a full convolution": with_before(lambda: Convolution(1)),
    "learned keys": with_mixer(Memory),
    "learned keys with a bias and a window": with_mixer(lambda: Memory(50, spelled_out=True)),
    "a shortcut within the window": shortcut(50, 50),
}
