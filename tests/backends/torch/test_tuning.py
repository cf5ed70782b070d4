"""The choice of a matmul variant, on a clock that only the matmuls move."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from sh_compile.backends.torch import tuning
from sh_compile.ops.matmul import MatmulVariant

WEIGHTS = [torch.zeros(64, 32)] * 40  # 8 KiB each


@pytest.fixture
def choose(monkeypatch):
    """Returns the name and settings of the winner, given how long each variant takes."""
    clock = SimpleNamespace(now=0.0)
    calls = Counter()
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(tuning, "SAMPLE_BYTES", 2**17)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)

    def choose(rows, weights=WEIGHTS, stall=None, **seconds):
        def variant(name):
            def matmul(x, weight, bias, *settings):
                assert x.shape == (rows, weight.shape[1])
                calls[own := name + "".join(map(str, settings))] += 1
                clock.now += seconds.get(own, 1) + 1000 * (own == stall and calls[own] == 1)

            matmul.__name__ = name
            return matmul

        calls.clear()
        monkeypatch.setattr(tuning, "PLAIN", MatmulVariant(variant("plain")))
        monkeypatch.setattr(tuning, "linear_in_slabs", variant("slabs"))
        monkeypatch.setattr(tuning, "linear_by_onednn", variant("onednn"))
        monkeypatch.setattr(tuning, "linear_streamed", variant("streamed"))
        chosen = tuning.choose_variant(weights, rows)
        return chosen and (chosen.function.__name__, *chosen.settings)

    choose.calls = calls
    return choose


def test_the_fastest_wins(choose):
    assert choose(4, plain=0.5) is None
    assert choose(4, slabs2=0.5) == ("slabs", 2)
    assert choose(4, slabs1=0.5) == ("slabs", 1)
    assert choose(4, onednn=0.5) == ("onednn",)
    assert choose(4, streamed=0.5) == ("streamed",)
    assert choose(128, plain=0.5, slabs2=0.1, streamed=0.1) is None  # those are only for a few rows


def test_a_close_race_always_has_the_same_winner(choose):
    assert choose(4, slabs2=0.9) is None
    assert choose(128, plain=0.97) == ("onednn",)
    assert choose(128, plain=0.9) is None


def test_one_stall_does_not_decide(choose):
    assert choose(4, slabs1=0.5, stall="slabs1") == ("slabs", 1)


def test_only_a_sample_is_timed_and_nothing_for_a_small_model(choose):
    choose(4)
    assert choose.calls["plain"] == 5 * 16
    assert choose(4, WEIGHTS[:1], onednn=0.1) is None and not choose.calls


@pytest.mark.parametrize("odd", [torch.zeros(64, 32).half(), torch.zeros(64, 64)[:, ::2]])
def test_onednn_is_left_out_if_it_cannot_take_every_weight(choose, odd):
    assert choose(4, [*WEIGHTS, odd], onednn=0.1, streamed=0.1) is None


@pytest.mark.parametrize("variant", [None, MatmulVariant(tuning.linear_in_slabs, (2,))])
def test_a_choice_is_kept_for_later_processes(variant, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    other = MatmulVariant(tuning.linear_by_onednn)
    for chosen in (variant, other):
        monkeypatch.setattr(tuning, "choose_variant", lambda *_, chosen=chosen: chosen)
        assert tuning.cached_variant(WEIGHTS, 4) == variant
    assert tuning.cached_variant(WEIGHTS, 8) == other


@pytest.mark.parametrize("onednn", [False, True])
def test_the_code_for_prompts_streams_a_drafts_rows_if_that_wins(onednn, monkeypatch, tmp_path):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    winners = {tuning.DRAFT_ROWS: MatmulVariant(tuning.linear_streamed)}
    winners[tuning.MANY_ROWS] = MatmulVariant(tuning.linear_by_onednn) if onednn else None
    monkeypatch.setattr(tuning, "choose_variant", lambda _, rows: winners[rows])
    for _ in ("timed", "kept"):
        variant = tuning.cached_variant(WEIGHTS, tuning.MANY_ROWS)
        assert variant == MatmulVariant(tuning.linear_by_rows, (onednn,))
    weight, bias = torch.randn(9, 70), torch.randn(9)
    for x in (torch.randn(1, 3, 70), torch.randn(1, 70, 40).mT):
        expected = torch.nn.functional.linear(x, weight, bias)
        ours = variant.function(x, weight, bias, *variant.settings)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
