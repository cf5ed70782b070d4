"""Forms of other people's decoders: each is right, or refused at its own line."""

import functools
import linecache

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from sh_compile.ops import experts
from sh_compile.testing import assert_parity
from . import forms, zoo
from .forms import FORMS, Experts, with_attention, with_before, with_mixer
from .plain import HEAD, HEADS, POSITIONS, WIDTH, Attention, Decoder, distances
from .promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention")
EXPORTED = "experts by_where", "a depthwise convolution", "learned keys with a bias and a window"
SLOW = (
    "experts by_mask",
    "experts by_sorting_copies",
    "flex with a mask",
    "a full convolution",
    "a mask compared with zero",
)


def transform(model, budget=24, **settings):
    return sh_compile.transform(model, budget, backend="eager", **settings)


def on(back_end, name):
    is_slow = name in SLOW if back_end == "torch" else name not in EXPORTED
    return pytest.param(back_end, name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("back_end", "name"), [on(b, n) for b in ("torch", "onnx") for n in FORMS])
def test_is_right_to_300_tokens_and_runs_past_its_budget(back_end, name, tmp_path):
    model = FORMS[name]()
    tokens = random_ids(3, 300)
    lm = build_model(analyse(model), CompileOptions.checked(300, "window", None, "eager", 100))
    if back_end == "onnx":
        sh_compile.export_onnx(lm, tmp_path)
        lm = sh_compile.load_onnx(tmp_path)
    cache = lm.new_cache(3)
    calls = tokens.tensor_split([1, 2, 70, 298, 299], 1)
    assert_close(torch.cat([lm(x, cache=cache).logits for x in calls], 1), model(tokens))
    assert lm.report.limit.tokens == POSITIONS
    assert_rows_independent(lm, POSITIONS)


@pytest.mark.slow
def test_the_forms_that_have_nodes_of_their_own_are_compiled():
    before = nn.Sequential(forms.Convolution(WIDTH), Experts(forms.by_where))
    model = Decoder(forms.Memory, layers=1, before=before)
    tokens = random_ids(2, 300)
    first = (lm := sh_compile.transform(model, 300, "window"))(tokens[:, :-1])
    logits = torch.cat([first.logits, lm(tokens[:, -1:], cache=first.cache).logits], 1)
    assert_close(logits, model(tokens))


def test_an_expert_multiplies_only_its_own_tokens_and_may_be_quantized(monkeypatch):
    program = analyse(FORMS["experts by_where"]())
    tokens = random_ids(1, 20)
    multiplied = []
    exact, quantized = (
        build_model(program, CompileOptions.checked(24, backend="eager", weight_bits=bits))
        for bits in (None, 8)
    )
    assert 0 < mean_kl(quantized(tokens).logits, exact(tokens).logits) <= MAX_KL

    def counting(rows, chosen, matmul, by_expert=experts.by_expert, **sizes):
        return by_expert(rows, chosen, lambda x, e: multiplied.extend(x) or matmul(x, e), **sizes)

    monkeypatch.setattr(experts, "by_expert", counting)
    exact(tokens)
    assert len(multiplied) == 20 * 2 * 2  # tokens, experts for each, matmuls in an expert


def test_a_constant_that_was_tested_must_not_change():
    lm = transform(model := Decoder(layers=1, before=forms.ChecksItsTable()))
    model.before.table[0] = 0
    with pytest.raises(ValueError, match="transform it again"):
        lm(random_ids(1, 5))


def test_a_shortcut_that_computes_something_else_is_the_limit():
    assert transform(forms.shortcut(up_to=50, window=49)()).report.limit.tokens == 50


def test_a_longer_path_that_cannot_be_read_is_the_limit():
    def before(x):
        return x.cummax(1, None) if x.shape[1] > 600 else x

    assert transform(Decoder(layers=1, learned=False, before=before)).report.limit.tokens == 600


class MildMask(forms.StoredBias):
    """Its bias is large on the keys that it hides."""

    def attend(self, q, k, v):
        count = q.shape[2]
        rising = -self.alibi * self.mask.sign().abs() + self.alibi.tril()
        scores = q @ k.mT + rising[:, :count, :count] - 1e4 * (distances(q) < 0)
        return scores.softmax(-1) @ v


class Reshaping(forms.ChecksItsTable):
    def forward(self, x):
        return x + self.table[: x.shape[1]].unsqueeze_(0)


def without_its_length(model, ids):
    x = model.embed(ids)
    return model.head(F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.parametrize(
    ("build", "call"),
    [(with_mixer(MildMask), None), (with_before(Reshaping), None), (Decoder, without_its_length)],
)
def test_is_not_refused(build, call):
    assert_parity(model := build(), transform(model, call=call), call=call)


def overwritten(x):
    y = x.roll(1, 1)
    y[:, 0] = 0
    return y


def added_in_place(x):
    y = x.clone()
    y[:, 2:] += x[:, :-2]
    return y


SHIFTS = {
    "padding": lambda x: F.pad(x, (0, 0, 3, -3), value=0.5),
    "half the channels": lambda x: torch.cat([x[..., :16], F.pad(x[..., 16:], (0, 0, 1, -1))], -1),
    "zeros first": lambda x: torch.cat([torch.zeros_like(x[:, :1]), x], 1).tanh()[:, :-1],
    "a roll that is overwritten": overwritten,
    "in place": added_in_place,
    "dilation": lambda x: F.conv1d(F.pad(x.mT, (6, 0)), torch.ones(32, 8, 3), None, 1, 0, 3, 4).mT,
}


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_is_carried_at_any_length(name):
    model = Decoder(layers=1, learned=False, before=lambda x: x + SHIFTS[name](x))
    assert_parity(model, lm := transform(model, 80))
    assert lm.report.limit is None


def test_prefix_tuning():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = peft.get_peft_model(zoo.build("llama"), config).eval()
    assert_parity(model, lm := transform(model, 64))
    assert all("learned keys" in site.notes for site in lm.report.sites)


def mean_of_its_own(m, rows, weights, chosen):
    (row,) = torch.where(chosen[:, 0] == 1)
    return rows.index_add(0, row, rows[row].softmax(0))


def by_number(m, rows, weights, chosen):
    (row,) = torch.where(chosen[:, 0] == 1)
    return rows.index_add(0, row, rows[row] * (row > 200)[:, None])


def twice_over(m, rows, weights, chosen):
    row, slot = torch.where(chosen // 2 == 1)
    return rows.index_add(0, row, weights[row, slot, None] * rows[row])


def if_any(m, rows, weights, chosen):
    return 2 * rows if (chosen < 4).any() else rows


def if_several(m, rows, weights, chosen):
    (row,) = torch.where(chosen[:, 0] == 1)
    return rows.index_add(0, row, rows[row]) if row.numel() > 1 else rows


def by_their_count(m, rows, weights, chosen):
    return rows * (torch.arange(len(rows)) < len(rows[chosen[:, 0] < 9]))[:, None]


def sorting(**changes):
    return looping(functools.partial(forms.by_sorting, **changes))


def sorted_backwards(m, rows, weights, chosen):
    order = chosen.flatten().argsort(descending=True)
    return rows.index_add(
        0, order // 2, forms.in_groups(m, rows[order // 2], forms.counted(chosen))
    )


def joined_backwards(m, rows, weights, chosen):
    order = chosen.flatten().argsort()
    groups = rows[order // 2].split(forms.counted(chosen).tolist())
    return rows.index_add(0, order // 2, torch.cat(groups[::-1]))


def put_back_elsewhere(m, rows, weights, chosen):
    y = forms.in_groups(m, rows[chosen.flatten().argsort() // 2], forms.counted(chosen))
    return rows.index_add(0, weights.flatten().argsort() // 2, y)


def weighed_unsorted(m, rows, weights, chosen):
    y = forms.in_groups(m, rows[(own := chosen.flatten().argsort() // 2)], forms.counted(chosen))
    return rows.index_add(0, own, y * weights.view(-1, 1))


def the_last_one_wins(m, rows, weights, chosen):
    y = forms.in_groups(m, rows[(own := chosen.flatten().argsort() // 2)], forms.counted(chosen))
    return rows.index_put([own], y)


def catching_an_assertion(x):
    try:
        assert (x > 0).sum((1, 2)).max().item() <= 20 * x.shape[1]
    except AssertionError:
        return -x
    return x


def by_the_first_token():
    return forms.Adapters(lambda x: x[:, 0, 0] > 0)


@torch.inference_mode()
def noting_in_place(x):
    seen = torch.zeros((), dtype=torch.bool).logical_or_((x > 99).any())
    return -x if seen else x


def row_by_row(q, k, v):
    shown = torch.zeros(q.shape[2], q.shape[2], dtype=torch.bool)
    for row in range(q.shape[2]):
        shown[row, : row + 1] = True
    return F.scaled_dot_product_attention(q, k, v, shown)


def keys_from_the_last_token(q, k, v):
    k, v = (torch.cat([x[:, :, -1:], x], 2) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, F.pad(distances(q) >= 0, (1, 0), value=True))


class OwnCache(Attention):
    def __init__(self):
        super().__init__()
        self.keys = torch.zeros(2, HEADS, POSITIONS, HEAD)

    def attend(self, q, k, v):
        self.keys[: len(k), :, : k.shape[2]] = k
        return super().attend(q, self.keys[: len(k), :, : k.shape[2]], v)


def sees_the_next_token(x):
    return x + torch.cat([x[:, 1:], x[:, :1]], 1)


def centred(x):
    return F.conv1d(x.mT, torch.ones(32, 1, 3), padding=1, groups=32).mT


class TimeFirst(Decoder):
    def forward(self, ids):
        return super().forward(ids.T).transpose(0, 1)


class Started(Decoder):
    def forward(self, ids, start):
        return self.head(
            self.blocks(self.embed(ids) + self.positions(start + torch.arange(len(ids[0]))))
        )


class Unbatched(Decoder):
    def forward(self, ids):
        (count,) = ids.shape
        return super().forward(ids.view(1, count))[0]


def looping(loop):
    return with_before(lambda: Experts(loop))


# A decoder, a part of the reason, and a part of the line that is named.
REFUSED = {
    "mixing the selected": (looping(mean_of_its_own), "size depends", "softmax(0)"),
    "numbers of the selected": (looping(by_number), "numbers of the tokens", "torch.where"),
    "a token selected twice": (looping(twice_over), "more than once", "index_add"),
    "any without a selection": (looping(if_any), "branches or loops", "(chosen < 4).any()"),
    "a test for several": (looping(if_several), "branches or loops", "numel() > 1"),
    "a count": (looping(by_their_count), "a number that depends", "torch.arange"),
    "other counts": (sorting(count=lambda x: forms.counted(3 - x)), "not where", ".split("),
    "mixing the sorted": (sorting(then=lambda y: y.cumsum(0)), "other than to group", "cumsum"),
    "sorted backwards": (looping(sorted_backwards), "other than to group", ".split("),
    "joined backwards": (looping(joined_backwards), "other than to group", "[::-1]"),
    "put back elsewhere": (looping(put_back_elsewhere), "other than to group", "index_add"),
    "weighed unsorted": (looping(weighed_unsorted), "other than to group", "y * weights"),
    "the last one wins": (looping(the_last_one_wins), "other than to group", "index_put"),
    "rows chosen by a token": (with_before(by_the_first_token), "size depends", "== number"),
    "an assertion that may fail": (with_before(lambda: catching_an_assertion), "branches", "20 *"),
    "a note in place": (with_before(lambda: noting_in_place), "branches or loops", "if seen"),
    "a mask row by row": (with_attention(row_by_row), "torch.arange", "for row in range"),
    "keys from a token": (with_attention(keys_from_the_last_token), "not learned", "F.scaled"),
    "a table that looks ahead": (with_mixer(lambda: forms.StoredBias(1)), "not causal", "F.scaled"),
    "a cache of its own": (with_mixer(OwnCache), "switch that off", "] = k"),
    "the next token": (with_before(lambda: sees_the_next_token), "mixes positions", "x[:, 1:]"),
    "a centred convolution": (with_before(lambda: centred), "mixes positions", "F.conv1d"),
    "time first": (lambda: TimeFirst(layers=1), "call=", "def forward"),
    "a start": (lambda: Started(layers=1), "call=", "def forward"),
    "no batch": (lambda: Unbatched(layers=1), "call=", "(count,) ="),
}


@pytest.mark.parametrize("name", REFUSED)
def test_is_refused_at_its_own_line(name):
    build, reason, code = REFUSED[name]
    with pytest.raises(UnsupportedModelError, match=reason) as caught:
        transform(build())
    file, _, number = caught.value.line.rpartition(":")
    assert code in linecache.getline(file, int(number)) and caught.value.line in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (TimeFirst, lambda model, ids: model(ids.T).transpose(0, 1)),
        (Started, lambda model, ids: model(ids, start=0)),
        (Unbatched, lambda model, ids: model(ids[0])),
    ],
)
def test_call_says_how_a_model_is_called(kind, call):
    model = kind(layers=1)
    tokens = random_ids(2, 20)
    lm = transform(model, call=call)
    assert_close(lm(tokens).logits[1], call(model, tokens[1:]).reshape(20, -1))
    assert_parity(model, lm, call=call)


def test_a_fault_in_a_pass_is_a_refusal(monkeypatch):
    monkeypatch.setattr("sh_compile.passes.pipeline.lift_masks", lambda gm: [][0])
    with pytest.raises(UnsupportedModelError, match=r"does not foresee .*plain\.py") as caught:
        transform(Decoder(layers=1))
    assert "IndexError" not in str(caught.value) and isinstance(caught.value.__cause__, IndexError)
