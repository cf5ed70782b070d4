"""The ways to state a budget, and calibration."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile import Plan
from sh_compile.layout import CacheSpec, Store
from sh_compile.layout import budget as budgets
from sh_compile.policies import Merge
from .. import plain
from ..models import original, transformed
from ..promises import assert_works, mean_kl, random_ids


def lay_out(budget, layers=6, bits=None):
    cache_spec = CacheSpec(
        tuple(range(layers)), (Store(2, 16, 16, "float32", None, None, 256),) * layers, ()
    )
    return budgets.lay_out(cache_spec, budgets.parse_budget(budget), None, Merge(), bits)


def test_a_share_is_of_the_context_length():
    assert transformed("llama", 0.2).report.sites[0].slots == (51, 51)  # of 256
    with pytest.raises(ValueError, match="this model has none"):
        sh_compile.transform(plain.Decoder(layers=1, learned=False), 0.2, backend="eager")


def test_a_list_has_a_budget_for_each_layer():
    assert [site.slots for site in transformed("llama", [20, 40]).report.sites] == [
        (20, 20),
        (40, 40),
    ]
    with pytest.raises(ValueError, match="lists 3 layers"):
        transformed("llama", [20, 20, 20])


@given(st.integers(50, 5000), st.sampled_from([None, 8, 4]))
def test_a_size_gets_the_most_slots_that_fit(kib, bits):
    layout = lay_out(f"{kib}KiB", bits=bits)
    assert layout.nbytes <= 1024 * kib < lay_out(layout.budgets[0] + 1, bits=bits).nbytes


@given(st.integers(20, 2000), st.integers(1, 40))
def test_the_ramp_rises_around_its_mean_in_whole_chunks(mean, layers):
    layout = lay_out(f"ramp:{mean}", layers)
    slots = [heads[0] for heads in layout.slots]
    assert slots == sorted(slots) and layout.mean_budget == mean
    assert all((n - mean) % layout.chunk == 0 and n >= 2 * layout.chunk for n in slots)
    assert layers == 1 or mean < 60 or slots[0] < 0.7 * mean


def test_uneven_heads_are_not_padded(tmp_path):
    Plan([[20, 100], [60, 20]], 4).save(tmp_path / "plan.json")
    lm = transformed("llama", tmp_path / "plan.json")
    assert lm.new_cache().nbytes == transformed("llama", 50, chunk=4).new_cache().nbytes
    assert_works(original("llama"), lm, 20)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "newer format"),
        ({"format": "other"}, "not a file of the format"),
        ({"budgets": [[20, 0], [20, 20]]}, "not a valid plan"),
        ({"budgets": [[20, 20, 20], [20, 20]]}, "another model"),
        ({"chunk": None}, "not a valid plan"),
    ],
)
def test_a_bad_plan_is_refused(tmp_path, change, cause):
    Plan([[20, 20], [20, 20]], 4).save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        transformed("llama", str(path))


def test_calibration_gives_the_slots_to_the_heads_that_matter():
    model = plain.rotary()
    for block in model.blocks:
        block.mixer.out.weight[:, :16] *= 0.01  # the first KV head has almost no say
    reports = []
    plan = sh_compile.calibrate(
        model, random_ids(2, 160), 48, progress=lambda *x: reports.append(x)
    )
    assert plan.mean == 48 and reports[-1][0] == reports[-1][1]
    assert all(quiet < loud for quiet, loud in plan.budgets)
    assert all((n - 48) % plan.chunk == 0 and n >= 2 * plan.chunk for h in plan.budgets for n in h)

    tokens = random_ids(4, 160, seed=5)
    calibrated, uniform = (
        mean_kl(sh_compile.transform(model, b, backend="eager")(tokens).logits, model(tokens))
        for b in (plan, 48)
    )
    assert calibrated < uniform


def test_calibration_needs_more_text_than_the_budget():
    with pytest.raises(ValueError, match="longer than the budget"):
        sh_compile.calibrate(original("rotary"), torch.arange(30), 48)
