"""The passes that make a step of a whole sequence."""

import torch

from sh_compile.passes import pipeline
from .. import plain
from ..models import program
from .checks import after, check, count, one_layer


def test_lift_positions():
    check(program("nano").step, "token_positions(", "positions.weight", absent=["arange("])
    check(program("rotary").step, "index_select(blocks.0.mixer.table, 0", absent=["slice(blocks"])


def test_lift_positions_leaves_a_range_that_is_not_of_time():
    model = one_layer(learned=False, before=lambda x: x + torch.arange(plain.WIDTH) / 99)
    check(after([pipeline.canonicalize, pipeline.make_step], model), "arange(32")


def test_pick_logits_picks_right_after_the_last_site():
    sites = ["= attention("] * 2
    check(program("nano").step, *sites, ", pick)", "blocks.1.mixer.out.weight", "head.weight")


def test_scan_recurrent_layers_keeps_projections_out_of_the_loop():
    step = program("lfm2").step
    check(step, "c0_state", "linear(", "= scan_0(", "linear(", "'c0_state'", absent=["recurrence("])
    assert count(step.scan_0.cell, "linear") == 0
