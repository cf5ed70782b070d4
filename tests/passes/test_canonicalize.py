"""The passes that bring a captured graph to one form, and prove it local."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.passes import pipeline
from sh_compile.passes.analysis.find_cache_spec import find_cache_spec
from sh_compile.passes.ir import facts
from .. import plain
from ..models import program
from ..plain import Attention, distances, masked, scored, windowed
from ..promises import assert_works, random_ids
from .checks import after, check, count, one_layer

MATCHED = [pipeline.normalize, pipeline.match_attention]
MASKED = [*MATCHED, pipeline.lift_masks]


def test_normalize_finds_a_written_out_softmax():
    gm = after([pipeline.normalize], plain.nano(layers=1))
    check(gm, "masked_fill(", "softmax(masked_fill_1", absent=["exp(", "amax(", "view("])


def test_normalize_spells_a_number_written_under_a_mask_as_a_choice():
    model = one_layer(before=lambda x: x.index_put([x[..., 0] > 0], torch.tensor(0.5)))
    check(after([pipeline.normalize], model), "where(", absent=["index_put("])
    assert_works(model, sh_compile.transform(model, 24, backend="eager"), 24)


def test_normalize_leaves_a_quotient_over_another_dimension():
    model = one_layer(before=lambda x: x.exp() / x.exp().mean(-1, keepdim=True))
    check(after([pipeline.normalize], model), "exp(", "div(", absent=["softmax("])


@pytest.mark.parametrize("mixer", [Attention, plain.Tril, plain.Einops, plain.SequenceFirst])
def test_match_attention_brings_every_spelling_to_one_form(mixer):
    gm = after(MASKED, one_layer(mixer))
    absent = ["softmax(", "scaled_dot_product", "einsum(", "matmul(", "bmm("]
    check(gm, "= attention(", "score='score', tables=[]", "causal=True", absent=absent)


def test_match_attention_stores_kv_heads_and_not_their_repeats():
    gm = after(MASKED, plain.rotary(layers=1))
    check(gm, "= attention(", absent=["repeat_interleave("])
    assert [store.heads for store in find_cache_spec(gm).stores] == [2]


def test_match_attention_leaves_other_softmaxes():
    gm = after(MATCHED, one_layer(before=lambda x: x.softmax(-1) @ torch.eye(plain.WIDTH)))
    check(gm, "softmax(", "matmul(", "= attention(")
    assert count(gm, "attention") == 1


def in_a_wide_window(q, k, v):
    key = torch.arange(q.shape[2])
    query = key[:, None]
    return F.scaled_dot_product_attention(q, k, v, (key <= query) & (key > query - 32768))


def in_spans(q, k, v):
    span = torch.arange(q.shape[2]) // 6
    return F.scaled_dot_product_attention(q, k, v, (distances(q) >= 0) & (span[:, None] == span))


@pytest.mark.parametrize(
    ("mixer", "form"),
    [
        (windowed(4096), ["score='score'", "window=4096, span=None"]),
        (lambda: Attention(in_a_wide_window), ["score='score'", "window=32768"]),
        (scored(lambda s, d: s - (d - 10_000).clamp(min=0)), ["10000", "window=None"]),
        (lambda: Attention(in_spans), ["score='score'", "window=6, span=6"]),
        (scored(lambda s, d: s - 0.5 * d), ["sub(query, key)", "window=None"]),
        (scored(lambda s, d: torch.tanh(s / 4)), ["score='tanh(score)'", "scale=0.25"]),
        # It has holes, so it is no window, and must be replayed.
        (masked(lambda d: (d >= 0) & (d != 5000)), ["ne(sub(query, key), 5000)", "window=None"]),
    ],
    ids=["window", "wide window", "late bias", "spans", "bias", "soft cap", "hole"],
)
def test_lift_masks(mixer, form):
    check(after(MASKED, one_layer(mixer)), "= attention(", *form, absent=["masked_fill("])


def test_lift_masks_reads_a_whole_table_and_not_its_corner():
    model = plain.nano(layers=1)
    model.blocks[0].mixer.mask[0, 0, 400, 401] = 1
    with pytest.raises(UnsupportedModelError, match="not causal"):
        after(MASKED, model)


def test_widen_logits():
    gm = after([*MASKED, pipeline.widen_logits], one_layer(after=lambda x: x[:, -1]))
    assert gm(random_ids(1, 9)).shape == (9, plain.VOCAB)
    check(gm, "head.weight", absent=["select("])


def test_verify_locality_names_the_module_that_mixes_positions():
    with pytest.raises(UnsupportedModelError, match="mixes positions") as caught:
        after([pipeline.canonicalize], one_layer(before=nn.Softmax(1)))
    assert caught.value.module == "before"


def test_verify_locality_passes_what_mixes_only_channels():
    model = one_layer(before=lambda x: x.roll(1, 2).cumsum(-1).flip(-1) - x.mean(-1, True))
    check(after([pipeline.canonicalize], model), "roll(", "cumsum(", "flip(")


def test_bound_positions_counts_an_offset():
    class Offset(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.arange(x.shape[1]) + 2)

    gm = after([pipeline.canonicalize], one_layer(learned=False, before=Offset(100, plain.WIDTH)))
    assert (facts(gm).limit.tokens, facts(gm).vocab_size) == (98, plain.VOCAB)
    assert facts(after([pipeline.canonicalize], one_layer(learned=False))).limit is None


def test_route_experts():
    gm = program("mixtral").whole
    check(gm, "topk(", "expert_linear(", absent=["index(model.layers"])
    assert count(gm, "expert_linear") == 4


class AttendsInItsBranch(nn.Module):
    """The selected tokens attend to a learned memory, or else to each other."""

    def __init__(self, to_each_other):
        super().__init__()
        self.memory = nn.Parameter(torch.randn(1, 3, plain.WIDTH))
        self.to_each_other = to_each_other

    def forward(self, x):
        rows = x.flatten(0, 1)
        (at,) = torch.where(rows[:, 0] > 0)
        queries = rows[at][None]
        keys = queries if self.to_each_other else self.memory
        attended = F.scaled_dot_product_attention(queries, keys, keys)
        return rows.index_add(0, at, attended[0]).view_as(x)


def test_route_selections_takes_attention_to_constants_but_not_among_the_selected():
    gm = after([pipeline.canonicalize], one_layer(before=AttendsInItsBranch(False)))
    check(gm, "scaled_dot_product_attention(", "where(", absent=["index_add("])
    with pytest.raises(UnsupportedModelError, match="each selected token is computed alone"):
        after([pipeline.canonicalize], one_layer(before=AttendsInItsBranch(True)))


def test_absorb_latents():
    found = program("deepseek_v3")
    config = found.model.description.config
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    assert {(s.heads, s.key_width, s.value_width) for s in found.cache_spec.stores} == {
        (1, latent, 0)
    }
    assert all(store.value_width for store in program("llama").cache_spec.stores)


class Product(nn.Module):
    def __init__(self, multiply):
        super().__init__()
        self.multiply = multiply
        self.weight = nn.Parameter(torch.randn(plain.WIDTH, plain.WIDTH))
        self.bias = nn.Parameter(torch.randn(plain.WIDTH))

    def forward(self, x):
        return self.multiply(x[0], self.weight, self.bias)[None]


@pytest.mark.parametrize(
    ("multiply", "form"),
    [
        (lambda x, w, b: x @ w, "t(before.weight)"),
        (lambda x, w, b: x.mm(w.t()), "before.weight, None)"),
        (lambda x, w, b: x @ w.transpose(-1, -2), "before.weight, None)"),
        (lambda x, w, b: x @ w.permute(0, 1), "= t(permute"),
        (lambda x, w, b: torch.addmm(b, x, w), "t_1, before.bias)"),
    ],
)
def test_unify_projections(multiply, form):
    gm = after([pipeline.canonicalize], one_layer(before=Product(multiply)))
    check(gm, form, absent=["matmul(", "mm("])


@pytest.mark.parametrize(
    "multiply",
    [
        lambda x, w, b: torch.addmm(b, x, w, alpha=2),
        lambda x, w, b: torch.addmm(x, x, w),  # no bias: it differs from token to token
        lambda x, w, b: x + (w @ w)[0],
        lambda x, w, b: (w @ x.T).T,
    ],
)
def test_unify_projections_leaves_other_products(multiply):
    gm = after([pipeline.canonicalize], one_layer(before=Product(multiply)))
    assert count(gm, "addmm") + count(gm, "matmul") == 1


def test_a_bias_table_that_is_cut_from_its_end_limits_the_length():
    slopes = torch.arange(-39.0, 1)[None]
    model = one_layer(scored(lambda s, d: s + slopes[:, 40 - s.shape[-1] :]), learned=False)
    assert facts(after(MASKED, model)).limit.tokens == 40
