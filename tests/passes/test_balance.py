"""The measured inputs of the layers, and the factors that balance them against the weights."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.ops.quantized_weights import quantize_matrix, quantized_linear
from sh_compile.passes import pipeline
from sh_compile.passes.analysis import activations
from sh_compile.passes.weights.balance import balance, column_energy
from sh_compile.progress import ignore_progress
from .. import models


def test_the_sizes_are_those_of_the_original_in_float64():
    step = models.program("llama").step
    sizes = pipeline.measure_layers(step, 7, ignore_progress)
    model = models.original("llama", torch.float64)
    seen = []
    down = model.model.layers[-1].mlp.down_proj
    tokens = activations._zipf_tokens(model.config.vocab_size, activations.TOKENS)
    tokens[0] = 7
    with down.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        model(tokens[None])
    torch.testing.assert_close(sizes[-2], seen[0].square().mean(0).sqrt(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_the_weights_of_large_inputs_are_rounded_more_finely(bits):
    x = torch.randn(200, 96) * torch.where(torch.arange(96) % 20 == 0, 30, 1)
    weight = torch.randn(64, 96)
    factors, importance = balance(x.square().mean(0).sqrt(), column_energy(weight), bits)
    plain = quantized_linear(x, *quantize_matrix(weight, bits), 64)
    ours = quantized_linear(x * factors, *quantize_matrix(weight, bits, factors, importance), 64)
    exact = x @ weight.T
    assert (ours - exact).norm() < (0.7 if bits == 4 else 1) * (plain - exact).norm()


@given(st.lists(st.tuples(st.floats(min_value=0), st.floats(min_value=0)), min_size=1, max_size=70))
def test_any_sizes_give_factors_that_16_bits_hold(pairs):
    sizes, columns = torch.tensor(pairs, dtype=torch.float64).T
    factors, importance = balance(sizes, columns, 4)
    assert ((factors > 0) & (factors <= 1)).all()
    assert ((importance > 0) & importance.isfinite()).all()
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(factors.to(dtype).float(), factors)
