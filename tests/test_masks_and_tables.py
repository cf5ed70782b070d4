"""Masks that are made lazily, regrown, cut from their end or added in place; and tables' ends."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.frontend.decoder import call_plain
from . import masks
from .forms import with_attention
from .masks import MASKS, after_a_call, future, unlimited
from .plain import POSITIONS, VOCAB, WIDTH, Attention, Decoder, distances
from .promises import assert_close, random_ids

slow = pytest.mark.slow
QUICK = (
    "added to the last keys",
    "a bias cut from its end",
    "kept from an earlier call",
    "regrown angles",
    "0 in mask",
)


def transform(model, budget=300):
    return sh_compile.transform(model, budget, "window", backend="eager", recall=False)


def limit_of(lm):
    return lm.report.limit and lm.report.limit.tokens


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=slow) for x in MASKS])
def test_a_sound_mask_is_right_and_sets_no_limit(name):
    model = MASKS[name]()
    tokens = random_ids(2, 300)
    lm = transform(model)
    assert limit_of(lm) == (None if model.positions is None else POSITIONS)
    assert_close(lm(tokens).logits, call_plain(model, tokens))


def test_a_kept_mask_that_differs_from_a_new_one_is_the_limit():
    model = MASKS["kept from an earlier call"]()
    model.blocks[0].mixer.mask[34, 0] = -1
    assert limit_of(transform(model)) == 34


@slow
def test_a_table_that_is_regrown_with_other_values_is_the_limit():
    class Rescaled(masks.RegrownAngles):
        def angles(self, count):
            return super().angles(count) / (1 if count <= 35 else 2)

    assert limit_of(transform(after_a_call(unlimited(Rescaled), 35)())) == 35


SHARED = {}


@slow
def test_a_mask_in_a_global_variable_is_left_as_it_was():
    class Sharing(Attention):
        def attend(self, q, k, v):
            if "mask" not in SHARED or len(SHARED["mask"]) != q.shape[2]:
                SHARED["mask"] = future(q.shape[2])
            return F.scaled_dot_product_attention(q, k, v, SHARED["mask"])

    lm = transform(model := unlimited(Sharing)())
    tokens = random_ids(1, 50)
    assert type(SHARED["mask"]) is torch.Tensor
    assert_close(lm(tokens).logits, model(tokens))


class Growing(Attention):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x) * (self.calls < 1000)


def from_its_end(length):
    return future(length) + (torch.arange(length) / 100).sin()


def sorted_scores(q, k, v):
    return ((q @ k.mT).sort(-1).values + future(q.shape[2])).softmax(-1) @ v


def looked_up(q, k, v, cached=functools.cache(future)):  # noqa: B008
    return F.scaled_dot_product_attention(q, k, v, cached(q.shape[2]))


class Padding(masks.TakesAMask):
    def forward(self, tokens, attention_mask):
        attention_mask[:, 0] = tokens[:, 0] != 0
        return super().forward(tokens, attention_mask)


REFUSED = {
    "a buffer that counts": (unlimited(Growing), "changes this tensor"),
    "a bias by the end": (unlimited(lambda: masks.CutFromItsEnd(from_its_end)), "length of the"),
    "sorted scores": (with_attention(sorted_scores), "operation on attention scores"),
    "a cached function": (with_attention(looked_up), "looks something up by the number"),
    "our mask, changed": (lambda: Padding(lambda mask: 0 in mask), "branches"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_for_its_true_reason(name):
    build, reason = REFUSED[name]
    with pytest.raises(UnsupportedModelError, match=reason):
        transform(build())


class Table(nn.Embedding):
    """``read(self, positions)`` gives a vector for each position."""

    def __init__(self, read):
        super().__init__(600, WIDTH)
        self.read = read

    def forward(self, x):
        return x + self.read(self.weight, torch.arange(x.shape[1]))


def embedded(index):
    return lambda table, at: F.embedding(index(at), table)


TABLES = {
    "counted down": (embedded(lambda at: 599 - at), 600),
    "counted down slowly": (embedded(lambda at: 599 - at // 1000), 600_000),
    "there and back": (embedded(lambda at: 300 - (at - 300).abs()), 601),
    "a root": (embedded(lambda at: at.double().sqrt().long()), 360_000),
    "index_select": (lambda table, at: table.index_select(0, 100 - 2 * at), 51),
    "an index that may wrap once": (lambda table, at: table[599 - at], 1200),
    "periodic": (embedded(lambda at: (599 - at) % 600), None),
    "clamped": (embedded(lambda at: (599 - at).clamp(min=0)), None),
}


@pytest.mark.parametrize(
    "name", [x if "down" in x or x == "periodic" else pytest.param(x, marks=slow) for x in TABLES]
)
def test_the_limit_is_where_the_original_leaves_its_table(name):
    read, limit = TABLES[name]
    table = Table(read)
    assert limit_of(transform(Decoder(layers=1, learned=False, before=table))) == limit
    read(table.weight[:, :1], torch.arange(limit or 10**6))
    if limit is not None:
        with pytest.raises((IndexError, RuntimeError)):
            read(table.weight[:, :1], torch.arange(limit + 1))


class FallingBias(Attention):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(64, 1)

    def attend(self, q, k, v):
        bias = self.bias(63 - distances(q).abs())[..., 0]
        return F.scaled_dot_product_attention(q, k, v, bias + future(q.shape[2]))


def test_a_bias_table_that_is_counted_down_has_its_limit():
    assert limit_of(transform(unlimited(FallingBias)())) == 64


class RareIndex(Decoder):
    """Late in a text, one token makes it read row -1. Floats hide that from any limit."""

    def forward(self, tokens):
        index = torch.where((tokens == VOCAB - 1) & (torch.arange(tokens.shape[1]) > 520), -1, 0)
        return self.head(self.blocks(self.embed(tokens) + self.embed(index * (tokens.sin() < 9))))


def test_onnx_runtime_does_not_wrap_an_index_that_the_original_refuses(tmp_path):
    model = RareIndex(layers=1, learned=False)
    tokens = random_ids(1, 530, vocab=VOCAB - 1)
    sh_compile.export_onnx(transform(model, 600), tmp_path)
    exported = sh_compile.load(tmp_path)
    assert_close(exported(tokens).logits, model(tokens))
    tokens[0, -1] = VOCAB - 1
    for either in (model, exported):
        with pytest.raises(Exception, match=r"out of (range|data bounds)"):
            either(tokens)


class MatrixForEachPosition(nn.Module):
    """It gathers weights as a mixture of experts does, but by position."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(600, WIDTH, WIDTH) / 8)

    def forward(self, x):
        own = self.weights[torch.arange(x.shape[1])]
        return x + torch.bmm(x[0, :, None], own).view_as(x[:1])


def test_a_table_of_matrices_has_its_limit():
    model = Decoder(layers=1, learned=False, before=MatrixForEachPosition())
    lm = sh_compile.transform(model, 24, backend="eager", call=lambda model, ids: model(ids[:1]))
    assert limit_of(lm) == 600
