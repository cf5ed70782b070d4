"""Whole models with the kernels, against the same with the ATen lowering, well past the budget."""

import pytest
import torch

from sh_compile import Plan
from sh_compile.backends.torch.kernels import load_kernels
from sh_compile.policies import H2O
from ..models import transformed
from ..promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids

NATIVE = "native kernel"


class SquaredVotes(H2O):
    def votes(self, probabilities, queries):
        return probabilities.square()


CASES = {
    "merge": ("llama", {}, {NATIVE}),
    "no votes": ("nano", {"policy": "window"}, {NATIVE}),
    "8 bits": ("llama", {"kv_bits": 8, "policy": "h2o"}, {NATIVE}),
    "merge at 8 bits": ("llama", {"kv_bits": 8}, {NATIVE}),
    "a plan at 8 bits": (
        "rotary",
        {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 8},
        {NATIVE},
    ),
    "a plan at 4 bits": (
        "rotary",
        {"budget": Plan([[20, 28], [32, 24]], 4), "kv_bits": 4},
        {NATIVE},
    ),
    "latents": ("deepseek_v3", {}, {NATIVE}),
    "a window past the budget": ("mistral", {"budget": 6, "policy": "h2o"}, {NATIVE}),
    "scissorhands": ("llama", {"policy": "scissorhands"}, {NATIVE}),
    "own votes": ("nano", {"policy": SquaredVotes()}, {"ATen, for the policy's own votes"}),
    "sinks and rings": ("gpt_oss", {}, {NATIVE}),
    "soft caps and rings at 4 bits": ("gemma2", {"kv_bits": 4}, {NATIVE}),
    "rings at 8 bits": ("mistral", {"kv_bits": 8}, {NATIVE}),
    "BLOOM's ALiBi": ("bloom", {}, {NATIVE}),
    "MPT's ALiBi": ("mpt", {"kv_bits": 8}, {NATIVE}),
    "float64": ("rotary", {"dtype": torch.float64}, {"ATen, for float64"}),
}


def both(name, **settings):
    """Uncompiled, since Inductor has tests of its own."""
    load_kernels()
    native = transformed(name, backend="inductor", **settings)
    runner = native.engine.runner
    runner._variant = lambda rows, tokens: runner.uncompiled
    return native, transformed(name, **settings)


@pytest.mark.parametrize("case", CASES)
def test_the_report_says_which_site_has_the_kernel_and_the_logits_stay(case):
    name, settings, expected = CASES[case]
    native, plain = both(name, **settings)
    assert {site.lowering for site in native.report.sites} == expected
    assert ("fused_attention" in native.engine.runner.graph.code) == (NATIVE in expected)
    stores_by_kernel = settings.get("kv_bits") == 8 and "rings" not in case
    assert ("native_store" in native.engine.runner.graph.code) == stores_by_kernel
    assert all(lowering in str(native.report) for lowering in expected)
    assert mean_kl(*(assert_rows_independent(lm, 96) for lm in (native, plain))) <= MAX_KL


def test_the_tally_is_the_same():
    ours, expected = (lm(random_ids(2, 23)).cache.state for lm in both("llama"))
    assert_close(ours["g1_tally"], expected["g1_tally"], 1e-5)


def test_recalled_spans_and_pins():
    pair = both("llama", budget=60, recall=True)
    tokens = random_ids(2, 400)
    options = {"max_new_tokens": 12, "pin": 3, "output_logits": True}
    ours, expected = (lm.generate(tokens, return_dict_in_generate=True, **options) for lm in pair)
    assert mean_kl(torch.stack(ours.logits), torch.stack(expected.logits)) <= MAX_KL
