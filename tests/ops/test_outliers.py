"""Quantized caches on keys with huge channels, as Qwen2's biases make them."""

import functools

import pytest
import torch

import sh_compile
from sh_compile import compiler
from sh_compile.compiler import CompileOptions, analyse
from sh_compile.integrations.factory import build_model
from .. import zoo
from ..promises import MAX_KL, assert_rows_independent, mean_kl, random_ids


@functools.cache
def qwen(key_bias, **settings):
    """The bias is on each head's slowest rotary channel."""
    model = zoo.build("qwen2", initializer_range=0.15, **settings).requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        slowest = slice(attention.head_dim // 2 - 1, None, attention.head_dim)
        attention.k_proj.bias[slowest] += key_bias
    return model, analyse(model)


def built(program, budget, **settings):
    return build_model(program, CompileOptions.checked(budget, backend="eager", **settings))


def cost_of_quantization(model, program, bits, budget):
    tokens = random_ids(8, 120)
    quantized, whole = (built(program, budget, kv_bits=b)(tokens).logits for b in (bits, None))
    return mean_kl(quantized, whole if budget < 120 else model(tokens).logits)


@pytest.mark.parametrize("budget", [120, 48], ids=["whole", "evicting"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_huge_bias_costs_no_more_than_twice_the_kl(bits, budget):
    usual, biased = (cost_of_quantization(*qwen(bias), bits, budget) for bias in (0, 400))
    assert 0 < biased <= 2 * usual


def test_it_would_cost_far_more_if_all_were_quantized(monkeypatch):
    usual = cost_of_quantization(*qwen(400), 4, 120)
    monkeypatch.setattr(compiler.program, "find_outliers", lambda gm, spec, longest: spec)
    assert cost_of_quantization(*qwen(400), 4, 120) > 10 * usual


def test_an_ordinary_model_sets_nothing_apart():
    layout = built(qwen(0)[1], 24, kv_bits=4).engine.layout
    assert layout == layout.without_outliers()


def test_in_rings_groups_and_onnx(tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    _, program = qwen(400, **windows)
    lm = built(program, sh_compile.Plan([[24, 32], [24, 24]], 4), kv_bits=4)
    sh_compile.export_onnx(lm, tmp_path)
    exported = sh_compile.load_onnx(tmp_path)
    assert exported.engine.layout == lm.engine.layout != lm.engine.layout.without_outliers()
    assert mean_kl(*(assert_rows_independent(m, 80) for m in (exported, lm))) <= MAX_KL


def test_a_cache_in_which_all_was_quantized_goes_on_as_it_did(tmp_path, monkeypatch):
    _, program = qwen(400)
    tokens = random_ids(2, 31)
    lm = built(program, 40, kv_bits=8)
    monkeypatch.setattr(compiler.program, "find_outliers", lambda gm, spec, longest: spec)
    earlier = built(program, 40, kv_bits=8)
    (cache := earlier(tokens[:, :30]).cache).save(tmp_path / "cache")
    loaded = lm.load_cache(tmp_path / "cache")
    assert all(torch.equal(x, loaded.state[name]) for name, x in cache.state.items())
    now = lm(tokens[:, 30:], cache=loaded)
    then = earlier(tokens[:, 30:], cache=cache)
    assert mean_kl(now.logits, then.logits) < 0.02  # the new token's own key is stored better
