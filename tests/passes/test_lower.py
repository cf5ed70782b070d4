"""The passes for one back end."""

import functools

import pytest
import torch

import sh_compile
from sh_compile.layout import budget as budgets
from sh_compile.ops.matmul import MatmulVariant, linear_by_onednn, linear_in_slabs
from sh_compile.passes import facts, pipeline
from sh_compile.passes.ir.graphs import clone, find
from sh_compile.passes.ir.steps import example_step
from sh_compile.passes.lower.torch.split_blocks import trace_shapes
from sh_compile.policies import resolve_policy
from ..models import program
from ..promises import assert_close, random_ids
from .checks import after, check, count, one_layer, with_addmm, with_cache


def test_lower_nodes_and_update_in_place():
    gm = pipeline.update_in_place(pipeline.lower_nodes(with_cache("rotary"), "torch"))
    lines = "write_slots_(g0_keys", "attend(", "tally_votes(g0_tally", "copy_(g0_tally"
    check(gm, *lines, absent=["budgeted_attention", "track_importance", "write_slots("])


@pytest.mark.parametrize(("dim", "fused"), [(-1, 1), (0, 0)])
def test_fuse_norms(dim, fused):
    model = one_layer(before=lambda x: x * (x.pow(2).mean(dim, True) + 1e-6).rsqrt())
    assert count(after([pipeline.canonicalize, pipeline.fuse_norms], model), "rms_norm") == fused


@functools.cache
def uncompiled(make):
    return sh_compile.transform(make(), 24, backend="eager")


@pytest.mark.parametrize(
    "way",
    [*(MatmulVariant(linear_in_slabs, (n,)) for n in (1, 2, 7)), MatmulVariant(linear_by_onednn)],
)
@pytest.mark.parametrize("make", [one_layer, with_addmm])
def test_apply_matmul_variant(way, make):
    runner = uncompiled(make).engine.runner
    blocks = [pipeline.with_matmul_variant(block, way) for block in facts(runner.split).blocks]
    for gm in (blocks[0], blocks[-1]):
        check(gm, f"{way.function.__name__}(", absent=["= linear(", "= addmm("])
    inputs = example_step(runner.layout, "cpu", 3, 4, 5)
    assert_close(runner.split(blocks, *map(torch.clone, inputs)), runner.graph(*inputs))


def ready_for_onnx(name, rewrites):
    """A step graph after some passes, which must keep its logits and its new state."""
    found = program(name)
    policy = resolve_policy("merge")
    layout = budgets.lay_out(found.cache_spec, 24, None, policy, None)
    before = pipeline.lower_nodes(pipeline.add_cache(found.step, layout, policy), "torch")
    gm = clone(before)
    for rewrite in rewrites:
        gm = rewrite(gm)
    inputs = example_step(layout, torch.device("cpu"), 3, 4, 5)
    inputs[0] = random_ids(3, 4)
    torch.testing.assert_close(gm(*inputs), before(*inputs))
    return gm, trace_shapes(gm, [inputs]).tensors


@pytest.mark.parametrize("name", ["llama", "gptj"])  # halves, and interleaved pairs
def test_fuse_rotations(name):
    gm, _ = ready_for_onnx(name, [pipeline.fuse_rotations])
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
    gm = after([pipeline.normalize, pipeline.fuse_rotations], one_layer(before=shuffle))
    check(gm, "cat(", absent=["turn_"])


@pytest.mark.parametrize("name", ["llama", "nano"])
def test_put_tokens_first(name):
    gm, traced = ready_for_onnx(
        name, [pipeline.fuse_norms, pipeline.fuse_rotations, pipeline.put_tokens_first]
    )
    shapes = {traced[n][0][:-1] for n in find(gm, torch.ops.aten.linear.default)}
    assert shapes == {(12,)}
