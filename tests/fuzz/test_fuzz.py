"""About a minute of the fuzzers. ``make fuzz`` runs more."""

import pytest

from sh_compile.passes import pipeline
from . import damage, differential
from .differential import ACCEPTED, REFUSED


@pytest.mark.parametrize("seed", range(8))
def test_a_decoder_is_right_or_refused(seed):
    verdict = differential.verdict(described := differential.draw(seed))
    allowed = (ACCEPTED, REFUSED) if differential.traps_in(described) else (ACCEPTED,)
    assert verdict in allowed, f"{differential.shrink(described)}: {verdict}"


def test_the_fuzzer_finds_a_hole_and_shrinks_it(monkeypatch):
    monkeypatch.setattr(pipeline, "verify_locality", lambda gm: gm)
    sound = {"layout": "by_matmul", "mask": "short window", "bias": "alibi", "branch": "none"}
    described = differential.draw(0) | sound | {"mixer": "reversed", "gate": "late", "onset": 600}
    assert "logits are off" in differential.verdict(described)
    assert differential.shrink(described)["bias"] == "none"


@pytest.mark.parametrize("saved", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_damage_is_noticed_or_harmless(tmp_path, saved):
    folder = damage.write_files(tmp_path, saved)
    assert {damage.verdict(folder, seed) for seed in range(30)} <= set(damage.ALLOWED)


def test_a_factor_that_is_made_of_the_length_is_refused_by_name():
    sound = {"layout": "by_matmul", "heads": "plain", "mask": "causal", "bias": "none"}
    mixer = {"mixer": "summed tables", "gate": "open", "place": "before", "onset": 40}
    assert differential.verdict(sound | mixer | {"branch": "a floor"}) == REFUSED
