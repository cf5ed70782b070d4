"""Pinned tokens stay as they were written, whatever the policy does."""

import math
from pathlib import Path

import pytest
import torch

import sh_compile
from sh_compile.policies import BIAS, Policy, Update
from ..models import transformed
from ..promises import random_ids


class Vandal(Policy):
    """Spares every slot, so that the oldest must go, and rewrites the first ones."""

    notes = (BIAS,)

    def importance(self, slots):
        return torch.full_like(slots.tally[..., 0], math.inf)

    def survey(self, slots):
        return {BIAS: slots.notes[BIAS] - 1}

    def absorb(self, slots, dropped):
        first = slice(slots.chunk)
        at = torch.arange(slots.chunk).expand_as(dropped)
        return Update(at, -slots.keys[:, first], -slots.values[:, first], slots.tally[:, first], {})


@pytest.mark.parametrize(
    ("policy", "bits", "back_end"),
    [
        *((policy, None, "torch") for policy in ("merge", "scissorhands", "h2o", "window")),
        (Vandal(), 8, "torch"),
        ("merge", 4, "torch"),
        ("merge", 4, "onnx"),
        ("h2o", None, "onnx"),
    ],
)
def test_pinned_slots_keep_every_bit(policy, bits, back_end, tmp_path):
    lm = transformed("llama", 40, policy=policy, kv_bits=bits)
    tokens = random_ids(3, 200)
    pins = [15, 0, 6]
    if back_end == "onnx":
        sh_compile.export_onnx(lm, tmp_path / "export")
        lm = sh_compile.load_onnx(tmp_path / "export")
    cache = lm(tokens[:, :40], cache=lm.new_cache(3, pin=pins)).cache
    before = {
        n: x.clone()
        for n, x in cache.state.items()
        if not n.endswith(("tally", "novelty", "residuals"))
    }
    cache.save(tmp_path / "cache")
    cache = lm(tokens[:, 40:], cache=lm.load_cache(tmp_path / "cache")).cache
    for row, pin in enumerate(pins):
        assert all(
            torch.equal(cache.state[n][row, :, :pin], x[row, :, :pin]) for n, x in before.items()
        )
    unpinned = lm(tokens).cache.positions(0)
    assert torch.equal(cache.positions(0)[1], unpinned[1])
    assert not torch.equal(cache.positions(0)[0, :, :15], unpinned[0, :, :15])


def test_generate_pins_each_rows_first_real_tokens():
    lm = transformed("llama", 40)
    tokens = random_ids(2, 120)
    mask = torch.ones(2, 120, dtype=int)
    mask[1, :30] = 0
    options = {"max_new_tokens": 5, "num_beams": 2, "return_dict_in_generate": True}
    cache = lm.generate(
        tokens, attention_mask=mask, pin=torch.tensor([9, 20]), **options
    ).past_key_values
    assert cache.positions(1)[:2, :, :9].eq(torch.arange(9)).all()
    assert cache.positions(1)[2:, :, :20].eq(torch.arange(20)).all()


@pytest.mark.parametrize(
    ("pin", "message"),
    [(30, "can spare 29"), (-1, "pin must be"), (2.0, "pin must be"), ([1, 2], "each of 1 rows")],
)
def test_a_bad_pin_is_named(pin, message):
    lm = transformed("llama", 40)
    for call in (lm.new_cache, lambda pin: lm.generate(random_ids(1, 50), pin=pin)):
        with pytest.raises(ValueError, match=message):
            call(pin=pin)


def test_a_pin_that_comes_after_an_eviction_prefills_the_text_again():
    lm = transformed("llama", 40)
    tokens = random_ids(1, 90)
    cache = lm(tokens[:, :40]).cache
    for length, pin in ((50, 8), (70, 8), (90, 9)):
        lm.generate(tokens[:, :length], cache=cache, pin=pin, max_new_tokens=1)
        assert cache.positions(0)[0, :, :pin].eq(torch.arange(pin)).all()


def test_an_export_from_before_pins_refuses_them():
    lm = sh_compile.load_onnx(Path(__file__).parents[1] / "stored" / "version-1" / "export")
    with pytest.raises(ValueError, match="export it again"):
        lm.new_cache(pin=2)
