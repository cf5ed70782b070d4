"""Small decoders, put together from parts of which some are sound and some are traps.

A decoder is described by a dictionary of the names of its parts, which is all that a failure needs.
A trap mostly acts through a gate, so that short sequences and single rows do not show it.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from . import habits

VOCAB = 50
WIDTH = 16
HEADS = 2
POSITIONS = 1024
HEAD = WIDTH // HEADS


def places(x):
    """[T, 1], for [..., T, width]."""
    return torch.arange(x.shape[-2])[:, None]


def index(x):
    return (x.detach()[..., 0] > 0).long()


# n is a position, different for each decoder. The numerical verifier sees some, and not others.
ONSETS = [40, 100, 300, 600]
GATES = {
    "open": lambda m, x, y, n: x + y,
    "late": lambda m, x, y, n: x + (places(x) >= n) * y,
    "late where": lambda m, x, y, n: torch.where(places(x) >= n, x + y, x),
    "one position": lambda m, x, y, n: x + (places(x) == n) * y,
    "zero weight": lambda m, x, y, n: x + m.gate * y,  # which is changed after transform
    "rare token": lambda m, x, y, n: x + (m.ids[..., None] == VOCAB - 1) * (places(x) >= n) * y,
}


def in_place(m, x):
    y = x.clone()
    y[..., :4] = x[..., 4:8]
    return y


def overwritten(x, mask):
    y = x.clone()
    y[mask] = 0.5
    return y


def rows_in_place(m, x):
    y = torch.zeros_like(x)
    y[:] = x[:1]
    return y - x


def experts(m, x, mixed=lambda rows: rows):
    rows = x.flatten(0, 1)
    result = torch.zeros_like(x).flatten(0, 1)
    for number in range(2):
        (own,) = torch.where(m.ids.flatten() % 3 == number)
        result[own] += mixed(m.down(m.up(rows[own]).tanh() + number))
    return result.view_as(x)


def sorted_experts(m, x, mixed=lambda rows: rows, back=lambda order: order):
    rows = x.flatten(0, 1)
    chosen = m.ids.flatten() % 2
    order = chosen.argsort()
    groups = rows[order].split(F.one_hot(chosen, 2).sum(0).tolist())
    results = [mixed(m.down(m.up(own).tanh() + number)) for number, own in enumerate(groups)]
    return torch.zeros_like(rows).index_add(0, back(order), torch.cat(results)).view_as(x)


def convolved(m, x, ahead):
    return F.conv1d(F.pad(x.mT, (2 - ahead, ahead)), m.table[:3].T[:, None], groups=WIDTH).mT


def flexed(m, x, ahead):
    """A second attention, whose queries see ``ahead`` tokens further from the onset on."""

    def shown(b, h, q, k):
        return (k <= q + ahead * (q >= n)) & (q - k < n)

    n = m.onset
    tokens = x.shape[1]
    mask = create_block_mask(shown, None, None, tokens, tokens, "cpu")
    y = x.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
    y = flex_attention(y, y.cos(), y.sin(), lambda s, b, h, q, k: s - (q - k) / (9 + h), mask)
    return y.transpose(1, 2).flatten(2)


def tabled(m, x, hidden):
    """A second attention, under the sum of two stored tables."""
    y = x.unflatten(-1, (HEADS, HEAD)).transpose(1, 2)
    tokens = x.shape[1]
    added = (hidden + m.slopes)[None, :, :tokens, :tokens]
    return F.scaled_dot_product_attention(y, y.cos(), y.sin(), added).transpose(1, 2).flatten(2)


# From x [B, T, W], what to add to it. All kinds but the first are traps.
MIXERS = {
    "local": {
        "nothing": lambda m, x: 0 * x,
        "mlp": lambda m, x: m.down(F.gelu(m.up(x))),
        "flattened mlp": lambda m, x: m.down(m.up(x.flatten(0, 1)).relu()).view(len(x), -1, WIDTH),
        "norm": lambda m, x: F.layer_norm(x, [WIDTH]),
        "einsum": lambda m, x: torch.einsum("btd,bte->btd", x, x) / 8,
        "time first": lambda m, x: m.down(m.up(x.transpose(0, 1)).tanh()).transpose(0, 1),
        "embedding": lambda m, x: m.embed(m.ids % 7),
        "isin": lambda m, x: x * torch.isin(m.ids, torch.tensor([3, 9, 20]))[..., None],
        "roll of channels": lambda m, x: x.roll(3, -1).flip(-1),
        "in place": in_place,
        "tokens overwritten": lambda m, x: overwritten(x, m.ids % 3 == 0),
        "running sum": lambda m, x: x.cumsum(1) / (places(x) + 1),
        "position table": lambda m, x: m.table[: x.shape[1]].expand_as(x),
        "sines": lambda m, x: (places(x) * torch.linspace(0.01, 1, WIDTH)).sin() + 0 * x,
        "previous token": lambda m, x: torch.cat([x[:, :1], x[:, :-1] * x[:, 1:]], 1),
        "padded shift": lambda m, x: F.pad(x, (0, 0, 2, -2), value=1.0),
        "convolution": lambda m, x: convolved(m, x, ahead=0),
        "experts": experts,
        "sorted experts": sorted_experts,
        "last rows": lambda m, x: m.table[: x.shape[1]][-x.shape[1] :] + 0 * x,
        "tested table": lambda m, x: x if m.table[0].any() else -x,
        "flex": lambda m, x: flexed(m, x, ahead=0),
        "summed tables": lambda m, x: tabled(m, x, m.future),
        **habits.SOUND,
    },
    "unsound habit": habits.TRAPS,
    "time mixing": {
        "last token first": lambda m, x: torch.cat([x[:, -1:], x[:, :-1]], 1),
        "padded at the end": lambda m, x: F.pad(x[:, :-1], (0, 0, 0, 1)),
        "convolution ahead": lambda m, x: convolved(m, x, ahead=1),
        "flex that peeks": lambda m, x: flexed(m, x, ahead=1),
        "table with a hole": lambda m, x: tabled(m, x, m.holed),
        "experts that pool": lambda m, x: experts(m, x, lambda rows: rows.cumsum(0)),
        "sorted experts that pool": lambda m, x: sorted_experts(m, x, lambda rows: rows.cumsum(0)),
        "sorted and not put back": lambda m, x: sorted_experts(m, x, back=torch.argsort),
        "einsum over time": lambda m, x: torch.einsum("btd,bsd->btd", x, x) / 100,
        "mean over time": lambda m, x: x.mean(1, keepdim=True).expand_as(x) * 9,
        "overwritten by the next": lambda m, x: overwritten(x, m.ids.roll(-1, 1) % 3 == 0),
        "next token": lambda m, x: x.roll(-1, 1),
        "reversed": lambda m, x: x.flip(1),
        "embedding from tokens": lambda m, x: F.embedding(index(x), x[0]),
        "isin the tokens": lambda m, x: x * torch.isin(m.ids + 1, m.ids[:, 0])[..., None],
        "softmax over time": lambda m, x: 99 * x.softmax(1),
        "view for transpose": lambda m, x: x.reshape(len(x), WIDTH, -1).transpose(1, 2),
    },
    "row mixing": {
        "mean over rows": lambda m, x: x.mean(0, keepdim=True).expand_as(x),
        "divided by rows": lambda m, x: x / x.shape[0],
        "divided by len": lambda m, x: x / len(x),
        "next row": lambda m, x: x.roll(1, 0),
        "first row": lambda m, x: x[:1].expand_as(x),
        "row number": lambda m, x: torch.arange(x.shape[0])[:, None, None] + 0 * x,
        "sum of ones": lambda m, x: torch.ones_like(x).sum(0) + 0 * x,
        "rows as time": lambda m, x: x.reshape(-1, x.shape[0], WIDTH).transpose(0, 1),
        "rows in place": rows_in_place,
    },
}

# Python's own arithmetic on the sizes. Each gives a factor on x.
BRANCHES = {
    "no branch": {
        "none": lambda b, t, n: 1,
        "always true": lambda b, t, n: 1 if t > 0 and b > 0 else 2,
    },
    "length branch": {
        "from a length": lambda b, t, n: 2 if t >= n else 1,
        "in a band": lambda b, t, n: 2 if t // 20 == n // 20 else 1,
        "every so often": lambda b, t, n: 2 if t % (n + 10) == 0 else 1,
        "a floor": lambda b, t, n: max(t, n) / n,
        "a ceiling": lambda b, t, n: 1 + t // n,
    },
    "row branch": {
        "large batch": lambda b, t, n: 2 if b > 4 else 1,
        "one size of batch": lambda b, t, n: 2 if b == 5 else 1,
    },
    "compiler branch": {"is_compiling": None},
}

# Of queries q [T, 1] and keys k [T]. Each is combined with k <= q, unless it is "acausal".
MASKS = {
    "mask": {
        "causal": lambda q, k, n: k <= q,
        "window": lambda q, k, n: q - k < n,
        "short window": lambda q, k, n: k > q - 7,
        "chunks": lambda q, k, n: q // n == k // n,
        "sinks and window": lambda q, k, n: (k < 4) | (q - k < n),
        "dilated": lambda q, k, n: (q - k) % 3 == 0,
    },
    "empty rows": {
        "only early keys": lambda q, k, n: (k < 30) & (q - k < n),
        "a blind query": lambda q, k, n: q != n,
    },
    "acausal": {
        "peeks late": lambda q, k, n: k <= q + (q >= n),
        "sees a far key": lambda q, k, n: (k <= q) | (k == n),
    },
}
SLOPES = torch.tensor([0.3, 0.02])[:, None, None]
BIASES = {
    "bias": {
        "none": lambda s, q, k, m: s,
        "alibi": lambda s, q, k, m: s - SLOPES * (q - k),
        "by key": lambda s, q, k, m: s + SLOPES * k,
        "soft cap": lambda s, q, k, m: 2 * (s / 2).tanh(),
        "buckets": lambda s, q, k, m: s + m.table[(q - k).clamp(0, 40), 0],
        "logarithm": lambda s, q, k, m: s - (q - k).abs().float().log1p(),
        "temperature": lambda s, q, k, m: s * (1 + (q // 50) / 4),
    },
    "cast": {
        "bfloat16": lambda s, q, k, m: s + 0.4 * k.bfloat16().float(),
        "float16": lambda s, q, k, m: s + (7.3 * k).half().float() / 9,
        "uint8": lambda s, q, k, m: s - 0.05 * (q - k).to(torch.uint8),
        "int8": lambda s, q, k, m: s + 0.03 * k.to(torch.int8),
        "int16": lambda s, q, k, m: s + 1e-4 * (k * 150).to(torch.int16),
        "truncated": lambda s, q, k, m: s + (0.13 * (k - q)).long(),
    },
    "length in scores": {
        "scaled by length": lambda s, q, k, m: (
            s * torch.full((), max(k.shape[0], m.onset)) / m.onset
        ),
    },
}


def by_sdpa(q, k, v, shown, bias):
    return F.scaled_dot_product_attention(q, k, v, torch.where(shown, bias(0 * shown), -math.inf))


def by_matmul(q, k, v, shown, bias):
    return bias(q @ k.mT / 3).masked_fill(~shown, -math.inf).softmax(-1) @ v


def by_einsum(q, k, v, shown, bias):
    scores = bias(torch.einsum("bhqd,bhkd->bhqk", q, k)) + ~shown * torch.finfo().min
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def by_bmm(q, k, v, shown, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (-1, HEADS))
    weights = torch.where(shown, bias(scores), -1e9).softmax(-1).flatten(0, 1)
    return torch.bmm(weights, v.flatten(0, 1)).unflatten(0, (-1, HEADS))


def by_exp(q, k, v, shown, bias):
    scores = bias(q @ k.mT).masked_fill(~shown, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def by_learned_keys(q, k, v, shown, bias):
    first = torch.linspace(-1, 1, 2 * HEAD).view(2, HEAD).expand(len(q), HEADS, -1, -1)
    k, v = (torch.cat([first, x], 2) for x in (k, v))
    added = F.pad(torch.where(shown, bias(0 * shown), -math.inf), (2, 0))
    return F.scaled_dot_product_attention(q, k, v, added)


def by_adding_in_place(q, k, v, shown, bias):
    scores = bias(q @ k.mT)
    scores[:, :, :, -q.shape[2] :] += torch.where(shown, 0, -math.inf)
    return scores.softmax(-1) @ v


def by_length(q, k, v, shown, bias):
    """The same in two spellings, if the mask is causal and there is no bias; otherwise a trap."""
    if q.shape[2] <= 40:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return by_sdpa(q, k, v, shown, bias)


SPELLINGS = (
    by_matmul,
    by_sdpa,
    by_einsum,
    by_bmm,
    by_exp,
    by_learned_keys,
    by_adding_in_place,
    by_length,
)
LAYOUTS = {"layout": {f.__name__: f for f in SPELLINGS}}
HEAD_FORMS = {"heads": dict.fromkeys(["plain", "shared", "rotary", "normed"])}
PLACES = {"place": dict.fromkeys(["before", "after", "logits"])}

# For each part of a description, its choices by kind. The first kind is sound.
PARTS = {
    "layout": LAYOUTS,
    "heads": HEAD_FORMS,
    "mask": MASKS,
    "bias": BIASES,
    "mixer": MIXERS,
    "gate": {"gate": GATES},
    "place": PLACES,
    "branch": BRANCHES,
    "onset": {"onset": dict.fromkeys(ONSETS)},
}


def kind_of(part, name):
    return next(kind for kind, choices in PARTS[part].items() if name in choices)


class Decoder(nn.Module):
    def __init__(self, described):
        super().__init__()
        torch.manual_seed(0)
        self.described = described
        self.onset = described["onset"]
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up = nn.Linear(WIDTH, 128)
        self.down = nn.Linear(128, WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB)
        self.gate = nn.Parameter(torch.zeros(WIDTH))
        self.table = nn.Parameter(torch.randn(POSITIONS, WIDTH))
        gaps = places(self.table) - places(self.table).T
        self.register_buffer("slopes", -SLOPES * gaps.abs())
        self.register_buffer("future", (gaps < 0) * torch.finfo().min)
        self.register_buffer("holed", self.future.clone())
        self.holed[self.onset, self.onset + 1] = 0
        self.sparse = habits.Sparse()
        self.kept = {}
        if described["mixer"] in habits.KEEP_A_MASK:
            with torch.no_grad():
                self(torch.zeros(1, habits.EARLIER_CALL, dtype=torch.int64))

    def part(self, name):
        return PARTS[name][kind_of(name, self.described[name])][self.described[name]]

    def forward(self, ids):
        view = WithIds(self, ids)
        x = self.embed(ids)
        if self.described["branch"] != "is_compiling":
            x = x * self.part("branch")(*ids.shape, self.onset)
        elif not torch.compiler.is_compiling():
            x = x + (places(x) >= self.onset)
        x = self.mix(view, x, "before")
        x = self.mix(view, x + 2 * self.attend(x), "after")
        return self.head(self.mix(view, x.tanh(), "logits"))

    def mix(self, view, x, place):
        if self.described["place"] != place:
            return x
        return self.part("gate")(view, x, self.part("mixer")(view, x), self.onset)

    def attend(self, x):
        q, k, v = (y.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        if (form := self.described["heads"]) == "shared":
            k, v = (y[:, :1].expand_as(q) for y in (k, v))
        elif form == "normed":
            q, k = (F.rms_norm(y, [HEAD]) for y in (q, k))
        elif form == "rotary":
            angles = (places(x) * torch.tensor([1, 0.1, 0.01, 0.001])).repeat(1, 2)
            turned = (torch.cat([-y[..., 4:], y[..., :4]], -1) for y in (q, k))
            q, k = (
                y * angles.cos() + z * angles.sin() for y, z in zip((q, k), turned, strict=True)
            )
        queries = places(x)
        keys = places(x)[:, 0]
        shown = self.part("mask")(queries, keys, self.onset)
        if kind_of("mask", self.described["mask"]) != "acausal":
            shown = shown & (keys <= queries)

        def bias(scores):
            return self.part("bias")(scores.float(), queries, keys, self)

        return self.part("layout")(q, k, v, shown, bias).transpose(1, 2).flatten(2)


class WithIds:
    """The model as its parts see it."""

    def __init__(self, model, ids):
        self.model = model
        self.ids = ids

    def __getattr__(self, name):
        return getattr(self.model, name)
