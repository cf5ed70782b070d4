"""The numerical verifier."""

import contextlib
import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.frontend import patches, rows
from sh_compile.ops.attention import attention
from sh_compile.passes import pipeline
from sh_compile.passes.ir.graphs import find
from sh_compile.verify import logit_error, numerics, verify_numerics
from . import plain, zoo
from .promises import assert_close, random_ids


def test_verify_numerics_scales_its_tolerance_to_the_type():
    expected = torch.randn(8, 50)
    assert verify_numerics(expected + 0.01, expected, torch.bfloat16) is None
    for wrong in (0.01, math.nan):
        assert "logits differ" in verify_numerics(expected + wrong, expected, torch.float32)


LOGITS = [0.0, 1e-3, -0.5, 2.0, -30.0, -600.0, -3e3, -1e9, -math.inf, math.inf, math.nan]


@given(st.lists(st.sampled_from(LOGITS), min_size=1, max_size=6), st.sampled_from(LOGITS))
def test_the_quick_way_to_the_error_is_taken_only_where_it_gives_the_same(logits, shift):
    expected = torch.tensor([logits], dtype=torch.float64)
    actual = expected.clone()
    actual[0, 0] += shift
    slow = numerics._errors_with_barred_tokens(actual, expected, torch.float32)
    wanted = float(slow.nan_to_num(math.inf, math.inf))
    assert logit_error(actual, expected, torch.float32) == pytest.approx(wanted)


def test_a_pass_that_goes_wrong_gets_the_model_refused(monkeypatch):
    def forget_the_scale(gm):
        for site in find(gm, attention):
            site.update_kwarg("scale", 1.0)
        return gm

    monkeypatch.setattr(pipeline, "absorb_latents", forget_the_scale)
    with pytest.raises(sh_compile.UnsupportedModelError, match="logits differ"):
        sh_compile.transform(plain.rotary(layers=1), 24, backend="eager")


def late(x, start):
    return torch.arange(x.shape[1])[:, None] >= start


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dim", "reason"), [(1, "within 512 tokens"), (0, "other rows")])
def test_it_sees_far_positions_and_other_rows(dim, reason, dtype, monkeypatch):
    monkeypatch.setattr(pipeline, "verify_locality", lambda gm: gm)
    monkeypatch.setattr(rows, "verify_rows", lambda gm: None)
    model = plain.Decoder(layers=1, after=lambda x: torch.where(late(x, 400), x.flip(dim), x))
    if dim == 1:  # a whole sequence in one step would reverse as the original does
        model.after = lambda x: torch.where(late(x, 400) & torch.compiler.is_exporting(), -x, x)
        monkeypatch.setattr(patches, "calling_model", contextlib.nullcontext)
    with pytest.raises(sh_compile.UnsupportedModelError, match=reason):
        sh_compile.transform(model.to(dtype), 24, backend="eager")


def test_the_path_that_is_captured_is_the_one_without_a_compiler():
    model = plain.Decoder(
        layers=1,
        learned=False,
        before=lambda x: x if torch.compiler.is_compiling() else x + late(x, 600),
    )
    tokens = random_ids(1, 700)
    assert_close(sh_compile.transform(model, 700, backend="eager")(tokens).logits, model(tokens))


def test_a_lack_of_memory_is_not_blamed_on_the_model():
    def greedy(x):
        if type(x) is torch.Tensor:  # and not while it is traced
            torch.empty(2**60, dtype=torch.uint8)
        return x

    with pytest.raises(MemoryError, match="not enough memory"):
        sh_compile.transform(plain.Decoder(layers=1, before=greedy), 24, backend="eager")


def with_large_biases(of_keys, of_queries):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    model = zoo.build("qwen2", initializer_range=0.15, rope_parameters=rope)
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias[7::8] += of_keys
        layer.self_attn.q_proj.bias[7::8] += of_queries
    return model


def test_a_model_that_magnifies_rounding_is_accepted():
    model = with_large_biases(400, 30)
    tokens = random_ids(2, 24)
    lm = sh_compile.transform(model, 24, backend="eager")
    assert_close(lm(tokens).logits, model(tokens).logits, 1e-2)


def test_such_a_model_is_held_to_its_own_noise():
    """Against float64, since two runs in float32 round alike on some processors."""
    model = with_large_biases(2000, 100)
    tokens = random_ids(1, 24)
    precise = copy.deepcopy(model).double()(tokens).logits[0]

    def again():
        return model(tokens).logits[0]

    assert "logits differ" in verify_numerics(precise, again(), torch.float32)
    assert verify_numerics(precise, again(), torch.float32, again) is None
    assert "logits differ" in verify_numerics(1.015 * precise, again(), torch.float32, again)


@pytest.mark.parametrize("mask", [-1e4, -1e9, -torch.inf])
def test_a_mask_among_the_logits_hides_no_error(mask):
    expected = torch.randn(4, 50)
    expected[:, :5] = mask
    wrong = expected + 0.1 * (torch.arange(50) == 9)
    assert verify_numerics(expected.clone(), expected, torch.float32) is None
    assert verify_numerics(wrong, expected, torch.float32) is not None


def test_one_token_of_nan_is_an_error_in_16_bits_too():
    expected = torch.randn(9, 50)
    actual = expected.index_fill(0, torch.tensor([3]), torch.nan)
    assert verify_numerics(actual, expected, torch.bfloat16) is not None
