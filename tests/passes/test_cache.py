"""The passes that give a step its cache."""

import torch

from sh_compile import Plan
from sh_compile.layout import budget as budgets
from sh_compile.policies import resolve_policy
from ..models import program
from ..promises import random_ids
from .checks import check, count, with_cache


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


def test_a_quantized_cache_is_written_as_packed_integers():
    check(with_cache("rotary", bits=4), "rotate(", "encode_together(", "write_slots(g0_key_scales")


def test_the_registered_nodes_keep_their_contracts():
    calls = {}

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "sh_compile":
                calls[target] = args, kwargs
            return super().call_function(target, args, kwargs)

    found = program("rotary")
    layout = budgets.lay_out(found.cache_spec, 24, None, resolve_policy("merge"), None)
    state = [torch.zeros(2, *t.shape, dtype=getattr(torch, t.dtype)) for t in layout.tensors]
    inputs = random_ids(2, 3), *map(torch.tensor, ([0, 0], [0, 0], [3, 2], [0]))
    Recorder(with_cache("rotary")).run(*inputs, *state)
    assert len(calls) == 2
    for target, (args, kwargs) in calls.items():
        torch.library.opcheck(target, args, kwargs, test_utils=("test_schema", "test_faketensor"))
