"""The passes that copy weights."""

import pytest
import torch
from torch import nn

from sh_compile.passes import pipeline
from sh_compile.passes.analysis.projections import find_projections
from .. import plain
from .checks import after, check, count, with_addmm


def test_join_projections():
    gm = after([pipeline.canonicalize, pipeline.join_projections], plain.rotary(layers=1))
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
    check(
        after([pipeline.canonicalize, pipeline.join_projections], model), "mixer", absent=["joined"]
    )


@pytest.mark.parametrize(("shared", "left"), [(False, 0), (True, 2)])
def test_transpose_weights_unless_used_twice(shared, left):
    gm = after([pipeline.canonicalize, pipeline.transpose_weights], with_addmm(shared))
    assert count(gm, "t") == left
    assert sum(not p.matrix.is_contiguous() for p in find_projections(gm)) == left


def test_repack_lets_go_of_what_it_has_copied():
    model = with_addmm()
    gm = after([pipeline.canonicalize, pipeline.repack], model)
    held = {x.data_ptr() for x in gm.state_dict().values()}
    assert model.blocks[0].up.weight.data_ptr() in held
    assert model.blocks[0].down.weight.data_ptr() not in held


@pytest.mark.parametrize("shape", [(1,), (1, 16)])
def test_join_projections_leaves_a_bias_that_broadcasts(shape):
    model = plain.rotary(layers=1)
    for layer in (model.blocks[0].mixer.k, model.blocks[0].mixer.v):
        layer.bias = nn.Parameter(torch.randn(shape))
    check(after([pipeline.canonicalize, pipeline.repack], model), "mixer.k.bias", absent=["joined"])
