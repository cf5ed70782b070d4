"""Modules without cache code: each is rewritten rightly, or refused."""

import copy
import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.testing import assert_parity
from . import plain
from .plain import Attention, Decoder, masked, scored, windowed
from .promises import assert_close, assert_works, random_ids

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])[:, None, None]


def transform(model, budget=24, **settings):
    return sh_compile.transform(model, budget, backend="eager", **settings)


class Wrapped(Decoder):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, tokens):
        return self.wrap(super().forward(tokens))


def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


WORKING = {
    "tril and a written-out softmax": plain.nano,
    "sliced RoPE and grouped queries": plain.rotary,
    "multi-query": lambda: Decoder(lambda: plain.Rotary(kv_heads=1), learned=False),
    "fused qkv": Decoder,
    "einops": lambda: Decoder(plain.Einops),
    "MultiheadAttention, sequence first": lambda: Decoder(plain.SequenceFirst),
    "TransformerEncoder": lambda: Decoder(plain.EncoderStack, layers=1),
    "window": lambda: Decoder(windowed(7)),
    "window wider than the budget": lambda: Decoder(windowed(40)),
    "ALiBi": lambda: Decoder(scored(lambda s, distance: s - SLOPES * distance)),
    "soft cap": lambda: Decoder(scored(lambda s, _: 3 * torch.tanh(s / 3))),
    "running mean": lambda: Decoder(before=running_mean),
    "bare squeeze": lambda: Decoder(before=lambda x: x.squeeze().softmax(1)[None]),
    "tuple": lambda: Wrapped(lambda logits: (logits, None)),
    "object": lambda: Wrapped(lambda logits: SimpleNamespace(logits=logits)),
}


@pytest.mark.parametrize("name", WORKING)
def test_works(name):
    model = WORKING[name]()
    assert_works(model, transform(model), 24)


@pytest.mark.parametrize(
    "last",
    [
        lambda x: x[:, -1],
        lambda x: x[:, -1:],
        lambda x: x[:, [-1]],
        lambda x: x[0, -1].view(4, 8).relu().view(32),
    ],
)
def test_logits_for_the_last_position_only_become_logits_for_all(last):
    model = Decoder(after=last)
    tokens = random_ids(1, 20)
    expected = torch.cat([model(tokens[:, :end]).view(1, 1, -1) for end in range(1, 21)], 1)
    assert_close(transform(model)(tokens).logits, expected)


class Counting(Attention):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def linear_attention(q, k, v):
    return (q @ k.mT).tril() @ v


def pruned(q, k, v):
    weights = (q @ k.mT).masked_fill(plain.distances(q) < 0, -math.inf).softmax(-1)
    return weights * (weights > 0.01) @ v


REFUSED = {
    "no attention": (lambda: Decoder(nn.Identity), "no attention was found"),
    "not causal": (lambda: Decoder(lambda: plain.EncoderStack(causal=False)), "not causal"),
    "one step ahead": (lambda: Decoder(masked(lambda d: d >= -1)), "not causal"),
    "far ahead": (lambda: Decoder(masked(lambda d: (d >= 0) | (d < -300))), "not causal"),
    "roll": (lambda: Decoder(before=lambda x: x.roll(1, 1)), "mixes positions"),
    "flip": (lambda: Decoder(before=lambda x: x.flip(1)), "mixes positions"),
    "pooling": (lambda: Decoder(before=lambda x: x - x.mean(1, True)), "mixes positions"),
    "length": (lambda: Decoder(before=lambda x: x / x.shape[1]), "mixes positions|length"),
    "mean over the batch": (lambda: Decoder(before=lambda x: x + x.mean(0, True)), "other rows"),
    "size of the batch": (lambda: Decoder(before=lambda x: x / len(x)), "number of rows"),
    "branch on the batch": (
        lambda: Decoder(before=lambda x: -x if len(x) > 1 else x),
        "other rows",
    ),
    "branch on a large batch": (
        lambda: Decoder(before=lambda x: -x if len(x) == 7 else x),
        "branches on the number of rows",
    ),
    "branch that cannot be traced": (
        lambda: Decoder(before=lambda x: -x if int(x.shape[0]) > 8 else x),
        "other rows",
    ),
    "pooled output": (lambda: Decoder(after=lambda x: x.mean(1)), "not logits"),
    "cut short": (lambda: Decoder(before=lambda x: x[:, : min(x.shape[1], 50)]), "cuts longer"),
    "a size with a floor": (
        lambda: Decoder(before=lambda x: x * x.new_ones(max(x.shape[1], 64)).sum() / 64),
        "does not grow evenly",
    ),
    "a size in bands": (
        lambda: Decoder(before=lambda x: x * x.new_ones(2 + x.shape[1] // 64).sum()),
        "does not grow evenly",
    ),
    "first position": (lambda: Decoder(after=lambda x: x[:, 0]), "not logits"),
    "no softmax": (lambda: Decoder(lambda: Attention(linear_attention)), "no softmax"),
    "pruned weights": (lambda: Decoder(lambda: Attention(pruned)), "after the softmax"),
    "branch on data": (lambda: Decoder(before=lambda x: x if x.sum() > 0 else -x), "branches"),
    "changes a buffer": (lambda: Decoder(Counting), "changes this tensor"),
    "noise": (lambda: Decoder(before=F.dropout), "dropout|differ"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused(name):
    build, reason = REFUSED[name]
    with pytest.raises(UnsupportedModelError, match=reason) as caught:
        transform(build())
    assert caught.value.module and caught.value.operation


def test_one_bad_layer_refuses_the_model_and_is_named():
    model = Decoder(layers=3)
    model.blocks[1].mixer = masked(lambda d: d > -1000)()
    with pytest.raises(UnsupportedModelError) as caught:
        transform(model)
    assert caught.value.module == "blocks.1.mixer"


def test_a_window_past_the_verifiers_horizon_is_right():
    model = Decoder(windowed(300))
    tokens = random_ids(1, 400)
    lm = transform(model, 512)
    assert [site.slots for site in lm.report.sites] == [(300,) * 4] * 2
    assert_close(lm(tokens).logits, model(tokens))


def in_blocks(q, k, v):
    block = torch.div(torch.arange(q.shape[2]), 41, rounding_mode="trunc")
    visible = (plain.distances(q) >= 0) & (block[:, None] == block)
    return F.scaled_dot_product_attention(q, k, v, visible)


LATE = {
    "undefined for future keys": scored(lambda s, d: s - torch.log(1 + 0.01 * d)),
    "truth values as numbers": scored(lambda s, d: s + 2 * ((d > 40) * 1.0 + (d > 60) * 1.0)),
    "a rounded quotient": lambda: Attention(in_blocks),
    "a bias in bfloat16": scored(lambda s, d: s + 0.4 * (d + 200).bfloat16().float()),
    "arithmetic in float16": scored(lambda s, d: s + 0.4 * (d.half() + 2000 - 2000)),
    "distances in 8 bits": scored(lambda s, d: s + 0.02 * d.to(torch.int8)),
    "a product in 32 bits": scored(lambda s, d: s + (d.int() * 2**25 < 0) * 2.0),
    "a mask in 32 bits": masked(lambda d: d.int() >= 0),
}


@pytest.mark.parametrize("name", LATE)
def test_a_formula_is_right_past_the_verifiers_horizon(name, tmp_path):
    model = Decoder(LATE[name], layers=1)
    tokens = random_ids(1, 200)
    sh_compile.export_onnx(lm := transform(model, 256), tmp_path)
    for either in (lm, sh_compile.load_onnx(tmp_path)):
        assert_close(either(tokens).logits, model(tokens))


class Relative(Attention):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(64, 1)

    def attend(self, q, k, v):
        distance = plain.distances(q)
        scores = q @ k.mT + self.bias(distance.clamp(min=0))[..., 0]
        return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v


class Halved(nn.Embedding):
    def forward(self, x):
        return x + super().forward(torch.arange(x.shape[1]) // 2)


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: Decoder(Relative, layers=1), 64),
        (lambda: Decoder(layers=1, learned=False, before=Halved(64, plain.WIDTH)), 128),
    ],
    ids=["relative bias", "slow positions"],
)
def test_the_limit_is_found(build, limit):
    lm = transform(model := build(), 256)
    assert lm.report.limit.tokens == limit
    assert_parity(model, lm)


@pytest.mark.parametrize(
    ("visible", "limit"),
    [
        (lambda query, key: (query - key < 100) & (key < 40), 139),
        (lambda query, key: (query - key < 9) & (query != 77), 77),
        (lambda query, key: (key % 50 == 2) | (query < 20), plain.POSITIONS),
        (lambda query, key: (key < query) | (query == 0), plain.POSITIONS),
    ],
)
def test_the_limit_is_the_first_query_that_sees_no_key(visible, limit):
    def attend(q, k, v):
        at = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(
            q, k, v, (at <= at[:, None]) & visible(at[:, None], at)
        )

    model = Decoder(lambda: Attention(attend), layers=1)
    tokens = random_ids(1, limit)
    lm = transform(model, 512)
    assert lm.report.limit.tokens == limit
    assert_close(lm(tokens).logits, model(tokens))


def test_a_branch_on_the_length_is_right_up_to_it_and_an_error_past_it():
    model = Decoder(before=lambda x: 2 * x if x.shape[1] > 100 else x)
    tokens = random_ids(1, 400)
    lm = transform(model, 512)
    out = lm(tokens[:, :100])
    assert_close(out.logits, model(tokens[:, :100]))
    for more, cache in ((tokens, None), (tokens[:, :1], out.cache)):
        with pytest.raises(ValueError, match="position limit is 100"):
            lm(more, cache=cache)


@pytest.mark.parametrize(
    "other_path",
    [
        lambda n: n // 64 == 4,
        lambda n: 3 * n % 1000 == 501,
        lambda n: (n - 300) * (n - 310) < 0,
        lambda n: n // 7 == 60_001,
        lambda n: abs(n / 12.5 - 20) < 0.5,
    ],
)
def test_a_branch_that_is_taken_only_in_a_band_is_the_limit(other_path):
    model = Decoder(
        layers=1, learned=False, before=lambda x: 2 * x if other_path(x.shape[1]) else x
    )
    assert transform(model).report.limit.tokens + 1 == next(filter(other_path, range(10**6)))


def test_a_branch_for_short_sequences_is_refused():
    with pytest.raises(UnsupportedModelError, match="logits differ"):
        transform(Decoder(before=lambda x: 2 * x if x.shape[1] < 5 else x))


def test_the_model_is_untouched_and_shares_its_weights():
    model = plain.rotary().train()
    before = copy.deepcopy(model.state_dict())
    attributes = [{*vars(m)} for m in model.modules()]
    lm = transform(model)
    lm.generate(random_ids(1, 30), max_new_tokens=3)
    assert all(module.training for module in model.modules())
    assert attributes == [{*vars(m)} for m in model.modules()]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {p.data_ptr() for p in lm.parameters()} == {p.data_ptr() for p in model.parameters()}


def test_a_model_that_merges_adapters_in_eval_is_untouched():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.weight.data += 1
            return super().train(mode)

    model = plain.nano(layers=1)
    model.head = Merging(plain.WIDTH, plain.VOCAB)
    before = model.head.weight.clone()
    transform(model)
    assert torch.equal(model.head.weight, before)


def test_a_change_to_the_model_is_followed_or_refused():
    model = plain.rotary(layers=1)
    tokens = random_ids(1, 20)
    lm = transform(model)
    earlier = lm(tokens).cache
    model.blocks[0].mixer.k.weight *= 2
    assert_parity(model, lm)
    with pytest.raises(ValueError, match="weights have changed since this cache"):
        lm(tokens, cache=earlier)
    model.blocks[0].mixer.table *= 2
    with pytest.raises(ValueError, match="transform it again"):
        lm(tokens)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(plain.rotary(layers=1).state_dict(), assign=True),
        lambda model: setattr(model.head, "bias", None),
        lambda model: setattr(model, "head", nn.Linear(plain.WIDTH, plain.VOCAB)),
    ],
)
def test_a_weight_or_layer_that_is_replaced_is_noticed(change):
    lm = transform(model := plain.rotary(layers=1))
    change(model)
    with pytest.raises(ValueError, match=r"has been replaced.*transform it again"):
        lm(random_ids(1, 5))


def test_the_model_may_be_deleted():
    lm = transform(model := plain.rotary(layers=1), repack=True)
    tokens = random_ids(1, 5)
    expected = model(tokens)
    gone = weakref.ref(model.blocks[0].mixer.q.weight)
    del model
    gc.collect()
    assert gone() is None
    assert_close(lm(tokens).logits, expected)


def test_padding_has_a_position_where_positions_are_a_running_sum():
    class Counted(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.ones(x.shape[:2], dtype=torch.int64).cumsum(1) - 1)

    lm = transform(model := Decoder(layers=1, before=Counted(512, plain.WIDTH)))
    tokens = random_ids(2, 3)
    mask = torch.tensor([[1, 1, 1], [0, 0, 0]])
    assert_close(lm(tokens, mask, cache=lm.new_cache(2)).logits[:1], model(tokens[:1]))


def test_repacking_keeps_the_logits_and_the_original():
    model = plain.rotary()
    lm = transform(model, repack=True)
    assert model.blocks[0].mixer.q.weight.data_ptr() not in {p.data_ptr() for p in lm.parameters()}
    assert_parity(model, lm)


def test_the_parity_check_can_fail():
    with pytest.raises(AssertionError, match="logits differ"):
        assert_parity(plain.rotary(), transform(plain.rotary()))


def test_generate_gives_the_tokens_of_a_plain_loop():
    model = plain.nano()
    tokens = random_ids(2, 5)
    generated = transform(model).generate(tokens, max_new_tokens=15)
    for _ in range(15):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    assert torch.equal(generated, tokens)


@pytest.mark.parametrize("shaped", [lambda x: x[0], lambda x: x.flatten(0, 1).view_as(x)])
def test_logits_for_one_row_or_shaped_like_another_tensor(shaped):
    model = Decoder(after=shaped, layers=1)
    tokens = random_ids(1, 20)
    assert_close(transform(model)(tokens).logits, model(tokens).view(1, 20, -1))


def test_a_model_that_converts_its_buffer_as_it_runs_can_be_identified(tmp_path):
    class Converting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.rand(32))

        def forward(self, x):
            self.gain = self.gain.to(x.dtype)
            return x * self.gain

    lm = transform(Decoder(before=Converting(), layers=1))
    lm(random_ids(1, 9)).cache.save(tmp_path / "cache")
    assert lm.load_cache(tmp_path / "cache").seen == [9]
