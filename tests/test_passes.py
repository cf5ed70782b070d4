"""One pass at a time: a small graph in, and the expected structure out."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import FileCheck
from transformers.pytorch_utils import Conv1D

from sh_compile import Plan, UnsupportedModelError, passes
from sh_compile.backends.examples import example_step
from sh_compile.cache import budget as budgets
from sh_compile.capture import Decoder, capture
from sh_compile.ops.products import Arrangement, linear_by_onednn, linear_in_slabs
from sh_compile.passes import pipeline
from sh_compile.policies import resolve_policy

from . import plain
from .models import program
from .plain import Attention, distances, masked, scored, windowed
from .promises import assert_close, random_ids

MATCHED = [pipeline.normalize, pipeline.match_attention]
MASKED = [*MATCHED, pipeline.lift_masks]


def after(rewrites, model):
    """The graph after some passes. Those over a whole sequence must keep its logits."""
    gm = capture(Decoder(model), "Model")
    for rewrite in rewrites:
        gm = rewrite(gm)
    if len(gm.graph.find_nodes(op="placeholder")) == 1:
        tokens = random_ids(1, 21)
        assert_close(gm(tokens).reshape(21, -1)[-1], model(tokens).reshape(-1, plain.VOCAB)[-1])
    return gm


def one_layer(mixer=Attention, **options):
    return plain.Decoder(mixer, layers=1, **options)


def with_addmm(shared=False):
    """Two of its projections store their weights as gpt2 does, [inputs, outputs]."""
    model = plain.Decoder(Attention, layers=2)
    for block in model.blocks:
        block.down = Conv1D(*block.down.weight.shape)
        nn.init.normal_(block.down.bias)
    if shared:
        model.blocks[1].down = model.blocks[0].down
    return model


def check(gm, *expected, absent=()):
    """The strings are in the graph's text in this order, and the absent ones nowhere."""
    text, checker = passes.show_graph(gm), FileCheck()
    for string in expected:
        checker.check(string)
    checker.run(text)
    assert [string for string in absent if string in text] == []


def with_cache(name, budget=24, policy="merge", bits=None):
    found, policy = program(name), resolve_policy(policy)
    layout = budgets.lay_out(found.needs, budget, None, policy, bits)
    return passes.add_cache(found.step, layout, policy)


def count(gm, operation):
    return passes.show_graph(gm).count(f" = {operation}(")


def test_normalize_finds_a_written_out_softmax():
    gm = after([pipeline.normalize], plain.nano(layers=1))
    check(gm, "masked_fill(", "softmax(masked_fill_1", absent=["exp(", "amax(", "view("])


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
    assert [store.heads for store in passes.find_needs(gm).stores] == [2]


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


class Convolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x.mT, (2, 0))).mT


def test_verify_locality_names_the_module_that_mixes_positions():
    with pytest.raises(UnsupportedModelError, match="mixes positions") as caught:
        after([passes.understand], one_layer(before=Convolution(plain.WIDTH, plain.WIDTH, 3)))
    assert caught.value.module == "before"


def test_verify_locality_passes_what_mixes_only_channels():
    model = one_layer(before=lambda x: x.roll(1, 2).cumsum(-1).flip(-1) - x.mean(-1, True))
    check(after([passes.understand], model), "roll(", "cumsum(", "flip(")


def test_bound_positions_counts_an_offset():
    class Offset(nn.Embedding):
        def forward(self, x):
            return x + super().forward(torch.arange(x.shape[1]) + 2)

    gm = after([passes.understand], one_layer(learned=False, before=Offset(100, plain.WIDTH)))
    assert (gm.meta["limit"].tokens, gm.meta["vocab_size"]) == (98, plain.VOCAB)
    assert after([passes.understand], one_layer(learned=False)).meta["limit"] is None


def test_lift_positions():
    check(program("nano").step, "token_positions(", "positions.weight", absent=["arange("])
    check(program("rotary").step, "index_select(blocks.0.mixer.table, 0", absent=["slice(blocks"])


def test_lift_positions_leaves_a_range_that_is_not_of_time():
    model = one_layer(learned=False, before=lambda x: x + torch.arange(plain.WIDTH) / 99)
    check(after([passes.understand, passes.make_step], model), "arange(32")


def test_pick_logits_picks_right_after_the_last_site():
    sites = ["= attention("] * 2
    check(program("nano").step, *sites, ", pick)", "blocks.1.mixer.out.weight", "head.weight")


def test_route_experts():
    gm = program("mixtral").whole
    check(gm, "topk(", "expert_linear(", absent=["index(model.layers"])
    assert count(gm, "expert_linear") == 4


def test_absorb_latents():
    found = program("deepseek_v3")
    config = found.model.config
    latent = config.kv_lora_rank + config.qk_rope_head_dim
    assert {(s.heads, s.key_width, s.value_width) for s in found.needs.stores} == {(1, latent, 0)}
    assert all(store.value_width for store in program("llama").needs.stores)


def test_carry_recurrences_keeps_projections_out_of_the_loop():
    step = program("lfm2").step
    check(step, "c0_state", "linear(", "= scan_0(", "linear(", "'c0_state'", absent=["recurrence("])
    assert count(step.scan_0.cell, "linear") == 0


def test_each_site_writes_attends_and_tracks():
    site = ["write_slots(g{0}_keys", "write_slots(g{0}_values", "= budgeted_attention("]
    site += ["= track_importance(g{0}_tally"]
    lines = [line.format(number) for number in range(2) for line in site]
    check(with_cache("rotary"), *lines, absent=["= attention("])


def test_a_policy_that_ignores_attention_tracks_nothing():
    check(with_cache("rotary", policy="window"), "budgeted_attention(", absent=["track_importance"])


def test_a_window_that_fits_is_a_ring_without_importance():
    gm = with_cache("gemma2")
    check(gm, "ring_positions(", "track_importance(g1_tally", absent=["g0_tally", "g0_positions"])


def test_heads_with_different_budgets_get_a_node_each():
    gm = with_cache("rotary", Plan([[20, 28], [24, 24]], 4))
    assert count(gm, "budgeted_attention") == count(gm, "track_importance") == 3


def test_sites_share_a_causal_mask():
    assert count(with_cache("rotary"), "slot_mask") == 1


def test_a_quantised_cache_is_written_as_codes():
    check(with_cache("rotary", bits=4), "rotate(", "encode_together(", "write_slots(g0_key_scales")


def test_the_registered_nodes_keep_their_contracts():
    calls = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "sh_compile":
                calls[target] = args
            return super().call_function(target, args, kwargs)

    found = program("rotary")
    layout = budgets.lay_out(found.needs, 24, None, resolve_policy("merge"), None)
    state = [torch.zeros(2, *t.shape, dtype=t.torch_dtype) for t in layout.tensors]
    inputs = random_ids(2, 3), torch.tensor([0, 0]), torch.tensor([3, 2]), torch.tensor([0])
    Recorder(with_cache("rotary")).run(*inputs, *state)
    assert len(calls) == 2
    for target, args in calls.items():
        torch.library.opcheck(target, args, test_utils=("test_schema", "test_faketensor"))


def test_lower_nodes_and_update_in_place():
    gm = passes.update_in_place(passes.lower_nodes(with_cache("rotary")))
    lines = "write_slots_(g0_keys", "attend(", "tally_votes(g0_tally", "copy_(g0_tally"
    check(gm, *lines, absent=["budgeted_attention", "track_importance", "write_slots("])


def test_join_projections():
    gm = after([passes.understand, passes.join_projections], plain.rotary(layers=1))
    check(
        gm,
        "joined_weight",
        "split_with_sizes(linear_1",
        "mixer.out.weight",
        absent=["mixer.q.weight"],
    )


def test_join_projections_leaves_a_weight_that_is_used_twice():
    model = plain.rotary()
    model.blocks[1].mixer = model.blocks[0].mixer
    check(after([passes.understand, passes.join_projections], model), "mixer", absent=["joined"])


@pytest.mark.parametrize(("shared", "left"), [(False, 0), (True, 2)])
def test_transpose_weights_unless_used_twice(shared, left):
    gm = after([passes.understand, passes.transpose_weights], with_addmm(shared))
    assert count(gm, "addmm") == left
    assert sum(not w.is_contiguous() for w in passes.projection_weights(gm)) == left


@pytest.mark.parametrize(("dim", "fused"), [(-1, 1), (0, 0)])
def test_fuse_norms(dim, fused):
    model = one_layer(before=lambda x: x * (x.pow(2).mean(dim, True) + 1e-6).rsqrt())
    assert count(after([passes.understand, passes.fuse_norms], model), "rms_norm") == fused


@pytest.mark.parametrize(
    "way", [*(Arrangement(linear_in_slabs, (n,)) for n in (1, 2, 7)), Arrangement(linear_by_onednn)]
)
@pytest.mark.parametrize("make", [one_layer, with_addmm])
def test_arrange_products(way, make):
    gm = after([passes.understand, lambda gm: passes.arrange_products(gm, way)], make())
    check(gm, f"{way.function.__name__}(", absent=["= linear(", "= addmm("])


def sharded(model, ranks=2):
    gm = passes.shard_blocks(after([passes.understand], model), passes.Rank(1, ranks, "group"))
    return passes.cut_weights(gm)


def test_shard_blocks_splits_a_fused_projection_by_head():
    model = one_layer()
    gm = sharded(model)
    check(gm, "= attention(", "all_reduce(", "out.bias", "gelu(", "all_reduce(", "down.bias")
    parts = [w for name, w in gm.state_dict().items() if "qkv_weight" in name]
    wanted = model.blocks[0].mixer.qkv.weight.view(3, 2, 16, -1)[:, 1].flatten(0, 1)
    assert sorted(torch.cat(parts).tolist()) == sorted(wanted.tolist())


def test_shard_blocks_leaves_a_site_with_too_few_kv_heads():
    gm = sharded(one_layer(lambda: plain.Rotary(kv_heads=1)))
    assert count(gm, "all_reduce") == 1
    assert "blocks.*.mixer.q" in passes.whole_projections(gm)


def test_verify_numerics_scales_its_tolerance_to_the_type():
    expected = torch.randn(8, 50)
    assert passes.verify_numerics(expected + 0.01, expected, torch.bfloat16) is None
    for wrong in (0.01, math.nan):
        assert "logits differ" in passes.verify_numerics(expected + wrong, expected, torch.float32)


def ready_for_onnx(name, rewrites):
    """A step graph after some passes, which must keep its logits and its new state."""
    found, policy = program(name), resolve_policy("merge")
    layout = budgets.lay_out(found.needs, 24, None, policy, None)
    before = passes.lower_nodes(passes.add_cache(found.step, layout, policy))
    gm = passes.clone(before)
    for rewrite in rewrites:
        gm = rewrite(gm)
    inputs = example_step(layout, torch.device("cpu"), 3, 4, 5)
    inputs[0] = random_ids(3, 4)
    torch.testing.assert_close(gm(*inputs), before(*inputs))
    passes.trace_shapes(gm, [inputs])
    return gm


@pytest.mark.parametrize("name", ["llama", "gptj"])  # halves, and interleaved pairs
def test_fuse_rotations(name):
    gm = ready_for_onnx(name, [passes.fuse_rotations])
    check(gm, "matmul(", "turn_0", "turn_1", "attend(", absent=["neg("])


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda x: torch.cat([-x[..., 8:], x.sin()[..., :8]], -1),  # of two tensors
        lambda x: torch.cat([-x[..., 8:].sin(), x[..., :8]], -1),
        lambda x: torch.cat([x[..., 8:], x[..., :8]], -1),
        lambda x: torch.cat([-(y := x.unflatten(2, (2, -1)))[:, :, 1:], y[:, :, :1]], 2).flatten(2),
    ],
)
def test_fuse_rotations_leaves_other_joins(shuffle):
    gm = after([pipeline.normalize, passes.fuse_rotations], one_layer(before=shuffle))
    check(gm, "cat(", absent=["turn_"])


@pytest.mark.parametrize("name", ["llama", "nano"])
def test_put_tokens_first(name):
    gm = ready_for_onnx(name, [passes.fuse_norms, passes.fuse_rotations, passes.put_tokens_first])
    shapes = {n.meta["shape"][:-1] for n in passes.find(gm, torch.ops.aten.linear.default)}
    assert shapes == {(12,)}
