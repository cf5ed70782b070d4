"""How weights are quantized and laid out."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.ops import quantized_weights


def widened(weight, bits):
    stored = quantized_weights.quantize_matrix(weight, bits)
    outputs, inputs = weight.shape
    return stored, quantized_weights.quantized_linear(torch.eye(inputs), *stored, outputs).T


@given(st.integers(1, 70), st.integers(1, 100), st.sampled_from([8, 4]), st.integers(-20, 20))
def test_each_weight_is_near_by_the_measure_of_its_own_block(outputs, inputs, bits, power):
    sizes = 10 ** torch.randint(-3, 3, (outputs, inputs)).float().repeat_interleave(32, 1)
    weight = torch.randn(outputs, inputs) * sizes[:, :inputs] * 2.0**power
    weight[0] = 0
    stored, back = widened(weight, bits)
    for block, near in zip(weight.split(32, 1), back.split(32, 1), strict=True):
        allowed = block.abs().amax(1, True) * (0.51 / 127 if bits == 8 else 0.25)
        assert ((near - block).abs() <= allowed).all()
    ids = torch.randint(outputs, (2, 5))
    assert torch.equal(
        quantized_weights.quantized_embedding(ids, *stored, inputs, torch.float32), back[ids]
    )


def test_four_bits_are_nearer_than_plain_quantization():
    weight = torch.randn(256, 32)
    step = weight.abs().amax(1, True) / 7
    plain = ((weight / step).round() * step - weight).square().mean()
    assert (widened(weight, 4)[1] - weight).square().mean() < 0.75 * plain


def test_the_search_spares_the_columns_that_count():
    weight = torch.randn(256, 32)
    importance = torch.ones(32)
    importance[:2] = 100
    stored = quantized_weights.quantize_matrix(weight, 4, importance=importance)
    weighted = quantized_weights.quantized_linear(torch.eye(32), *stored, 256).T
    errors = [(x - weight)[:, :2].square().mean() for x in (weighted, widened(weight, 4)[1])]
    assert errors[0] < 0.5 * errors[1]


def test_a_large_matrix_is_quantized_in_parts_as_it_would_be_whole(monkeypatch):
    weight = torch.randn(100, 40)
    whole = quantized_weights.quantize_matrix(weight, 4)
    monkeypatch.setattr(quantized_weights, "AT_A_TIME", 1)
    torch.testing.assert_close(quantized_weights.quantize_matrix(weight, 4), whole, rtol=0, atol=0)
