"""The numerical verifier."""

import math

import pytest
import torch

import sh_compile
from sh_compile.ops.attention import attention
from sh_compile.passes import pipeline
from sh_compile.passes.ir.graphs import find
from sh_compile.verify import verify_numerics
from . import plain


def test_verify_numerics_scales_its_tolerance_to_the_type():
    expected = torch.randn(8, 50)
    assert verify_numerics(expected + 0.01, expected, torch.bfloat16) is None
    for wrong in (0.01, math.nan):
        assert "logits differ" in verify_numerics(expected + wrong, expected, torch.float32)


def test_a_pass_that_goes_wrong_gets_the_model_refused(monkeypatch):
    def forget_the_scale(gm):
        for site in find(gm, attention):
            site.update_kwarg("scale", 1.0)
        return gm

    monkeypatch.setattr(pipeline, "absorb_latents", forget_the_scale)
    with pytest.raises(sh_compile.UnsupportedModelError, match="logits differ"):
        sh_compile.transform(plain.rotary(layers=1), 24, backend="eager")
