"""The passes that give a rank its part."""

import torch

from sh_compile.passes import pipeline
from sh_compile.passes.analysis.projections import whole_projections
from sh_compile.passes.shard.shard_blocks import Rank
from .. import plain
from .checks import after, check, count, one_layer


def sharded(model, ranks=2):
    gm = pipeline.shard_blocks(after([pipeline.canonicalize], model), Rank(1, ranks, "group"))
    return pipeline.cut_weights(gm)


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
    assert "blocks.*.mixer.q" in whole_projections(gm)
