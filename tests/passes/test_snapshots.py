"""Whole rewritten graphs, and what each pass changes, as text. ``make snapshots`` renews them.

They are of our own modules, whose graphs do not change with transformers.
"""

import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile import Plan
from sh_compile.compiler import analyse
from sh_compile.frontend.capture import capture
from sh_compile.frontend.decoder import Decoder
from sh_compile.ops.matmul import MatmulVariant, linear_in_slabs
from sh_compile.passes import ModuleBoundaries, facts, find_cuts, pipeline
from sh_compile.passes.ir.show import watch_passes
from sh_compile.passes.shard.cut_weights import read_from_memory
from sh_compile.passes.shard.shard_blocks import Rank
from sh_compile.testing import assert_snapshot
from .. import forms, plain, sparse
from ..copier import Copier
from ..hybrid import Hybrid
from .checks import one_layer, with_addmm

FOLDER = Path(__file__).with_name("snapshots")
CASES = {
    "learned_positions": (lambda: plain.nano(layers=1), {}),
    "rope_grouped_queries": (lambda: plain.rotary(layers=1), {"policy": "scissorhands"}),
    "plan_4_bits": (lambda: plain.rotary(layers=1), {"budget": Plan([[20, 28]], 4), "kv_bits": 4}),
    "ring": (lambda: plain.Decoder(plain.windowed(8), layers=1), {}),
    "two_layers": (plain.Decoder, {}),
    "hybrid": (Hybrid, {}),
    "experts": (lambda: one_layer(after=plain.Experts()), {}),
}


def transform(model, **settings):
    return sh_compile.transform(model, **{"budget": 24, "backend": "eager", **settings})


@pytest.mark.parametrize("name", CASES)
def test_snapshot(name, request):
    build, settings = CASES[name]
    lm = transform(build(), **settings)
    assert_snapshot(lm, FOLDER / f"{name}.txt", renew=request.config.getoption("--renew"))


def like_a_llama(x):
    x = x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt()
    return x + torch.cat([-x[..., 16:], x[..., :16]], -1)


def one_expert(x):
    (own,) = torch.where(x[0, :, 0] > 0)
    return x.index_add(1, own, x[:, own] @ torch.eye(plain.WIDTH))


def two_groups(x):
    signs = (x[0, :, 0] > 0).long()
    order = signs.argsort()
    a, b = x[0][order].split(torch.nn.functional.one_hot(signs, 2).sum(0).tolist())
    return x[0].index_add(0, order, torch.cat([a.sin(), b.cos()]))[None]


def canonicalize(model):
    pipeline.canonicalize(capture(Decoder(model), "Model"))


class WithSource(plain.Decoder):
    def __init__(self, layers):
        super().__init__(layers=layers, after=self.attend)
        self.register_buffer("example_source", torch.ones(1, 2, 3, plain.WIDTH // 2))

    def attend(self, x):
        scores = plain.heads(x, 2) @ self.example_source.mT / 4
        return plain.merged(scores.softmax(-1) @ self.example_source)


def with_optional_io():
    step = analyse(one_layer()).step
    facts(step).boundaries = ModuleBoundaries(embedding=("embed",), body=("blocks",))
    pipeline.widen(step, find_cuts(step).optional_io)


def for_torch():
    split = transform(plain.Decoder(learned=False)).engine.runner.split
    pipeline.with_matmul_variant(facts(split).blocks[-1], MatmulVariant(linear_in_slabs, (2,)))


def for_another_type():
    lm = transform(one_layer(before=plain.Experts()).bfloat16())
    pipeline.convert(pipeline.lower_for_onnx(lm.graph_module), torch.bfloat16, torch.float32)


def for_ranks():
    pipeline.shard(analyse(one_layer()).whole, Rank(1, 2, "group"), read_from_memory)


def for_calibration():
    recordings = [[torch.zeros(5, plain.HEADS, plain.HEAD)] * 3]
    pipeline.replay_sites(analyse(one_layer()).step, recordings)


# Something to compile, and the passes whose work it shows.
SHOWN = {
    "normalize match_attention lift_masks verify_locality bound_positions lift_positions "
    "pick_logits insert_cache track_importance lower_nodes update_in_place": (
        lambda: transform(plain.nano(layers=1))
    ),
    "route_experts widen_logits absorb_latents": lambda: transform(
        one_layer(plain.Latent, before=plain.Experts(), after=lambda x: x[:, -1])
    ),
    "carry_shifts": lambda: canonicalize(one_layer(before=forms.smear)),
    "unsort_experts": lambda: canonicalize(one_layer(before=two_groups)),
    "route_selections": lambda: canonicalize(one_layer(before=one_expert)),
    "match_indexers": lambda: analyse(sparse.decoder(run=2, layers=1)),
    "add_optional_io": with_optional_io,
    "match_cross_attention": lambda: canonicalize(WithSource(layers=1)),
    "scan_recurrent_layers": lambda: transform(Hybrid()),
    "unify_projections transpose_weights": lambda: transform(with_addmm(), repack=True),
    "join_projections fuse_norms fuse_rotations put_tokens_first": lambda: pipeline.lower_for_onnx(
        transform(plain.rotary(layers=1, before=like_a_llama)).graph_module
    ),
    "quantize_weights": lambda: transform(one_layer(after=plain.Experts()), weight_bits=4),
    "fuse_attention": lambda: transform(plain.nano(layers=1), backend="inductor"),
    "fuse_quantization": lambda: transform(plain.nano(layers=1), backend="inductor", kv_bits=8),
    "apply_matmul_variant split_blocks": for_torch,
    "separate_experts convert_type": for_another_type,
    "shard_blocks cut_weights": for_ranks,
    "expose_all_heads expose_heads": lambda: transform(Copier(), budget=160),
    "isolate_sites": for_calibration,
}
PASSES = {name: compile_it for names, compile_it in SHOWN.items() for name in names.split()}


@functools.cache
def changes(compile_it):
    with watch_passes() as found:
        compile_it()
    return found


@pytest.mark.parametrize("name", PASSES)
def test_before_and_after(name, request):
    change = changes(PASSES[name])[name]
    if name in ("verify_locality", "bound_positions"):
        assert change.before == change.after
    else:
        assert change.diff
        path = FOLDER / "passes" / f"{name}.diff"
        renew = request.config.getoption("--renew")
        assert_snapshot(change.diff, path, renew=renew)


def test_every_pass_is_shown():
    assert set(re.findall(r"\brun\((\w+)", inspect.getsource(pipeline))) == set(PASSES)
