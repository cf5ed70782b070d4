"""A stage notices when one of its passes has not done its part, and leaves its input alone."""

from dataclasses import replace

import pytest

from sh_compile.layout import budget as budgets
from sh_compile.passes import pipeline
from sh_compile.passes.ir import facts
from sh_compile.passes.ir.show import show_graph
from sh_compile.passes.shard.cut_weights import read_from_memory
from sh_compile.passes.shard.shard_blocks import Rank
from sh_compile.policies import Merge
from ..models import program
from .checks import with_cache


def through_all_stages():
    whole = pipeline.canonicalize(program("lfm2").model.path.graph)
    step = pipeline.make_step(
        whole, list(map(pipeline.canonicalize_cell, program("lfm2").model.cells))
    )
    layout = budgets.lay_out(program("lfm2").cache_spec, 24, None, Merge(), None)
    return pipeline.lower_for_torch(pipeline.add_cache(step, layout, Merge()))


@pytest.mark.parametrize(
    ("skipped", "clause"),
    [
        ("lift_masks", "sites are causal"),
        ("widen_logits", "logits are"),
        ("bound_positions", "size of the vocabulary"),
        ("scan_recurrent_layers", "recurrent layer has its state"),
        ("insert_cache", "each site has a cache"),
        ("track_importance", "returns all the state"),
        ("lower_nodes", "has a lowering"),
    ],
)
def test_a_pass_that_does_nothing_is_noticed(skipped, clause, monkeypatch):
    program("lfm2")
    monkeypatch.setattr(pipeline, skipped, lambda gm, *_: gm)
    with pytest.raises(AssertionError, match=f"a fault in sh_compile.*{clause}"):
        through_all_stages()


def test_a_stage_leaves_the_graph_that_it_is_given():
    found = program("gpt2")
    cached = with_cache("gpt2")
    rank = Rank(0, 2, "group")
    stages = [
        (found.model.path.graph, pipeline.canonicalize),
        (found.whole, lambda gm: pipeline.shard(gm, rank, read_from_memory)),
        (found.whole, pipeline.make_step),
        (found.step, pipeline.repack),
        (found.step, lambda gm: with_cache("gpt2")),
        (cached, pipeline.lower_for_torch),
        (cached, pipeline.lower_for_onnx),
    ]
    for gm, stage in stages:
        text = show_graph(gm)
        known = replace(facts(gm))
        assert show_graph(stage(gm)) != text
        assert (show_graph(gm), facts(gm)) == (text, known)
