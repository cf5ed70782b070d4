"""Measuring a model's noise runs the user's own code, and must leave it as it was."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from sh_compile.verify.numerics import other_rounding


def test_a_compiled_function_is_still_compiled_afterwards():
    graphs = []

    def noting(graph, inputs):
        graphs.append(graph)
        return graph

    square = torch.compile(lambda x: x @ x, backend=noting)
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    with other_rounding(torch.bfloat16):
        disturbed = square(x)
    assert not torch.equal(disturbed, x @ x)
    assert torch.equal(square(x), x @ x) and len(graphs) == 1


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_works_under_it_and_afterwards():
    x = torch.randn(1, 1, 5, 16, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
    with other_rounding(torch.float32):
        torch.testing.assert_close(flex_attention(x, x, x), expected)
    torch.testing.assert_close(flex_attention(x, x, x), expected)
