"""The static verifier alone, against running each token on its own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from sh_compile.errors import UnsupportedModelError
from sh_compile.frontend.capture import capture
from sh_compile.frontend.decoder import Decoder
from sh_compile.passes import pipeline

TABLE = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
COLUMNS = torch.tensor([1, 0, 3])


def index(x):
    return (x.detach().abs() * 5).long() % 4


# Of x [T, 8]. Each gives a tensor with one time dimension, which comes first.
MIXING = {
    "einsum that sums one operand": lambda x: torch.einsum("td,sd->td", x, x),
    "einsum over an ellipsis": lambda x: torch.einsum("td,...d->td", x, x),
    "einsum of three": lambda x: torch.einsum("td,se,sd->te", x, x, x),
    "embedding from the tokens": lambda x: F.embedding(index(x)[:, 0], x),
    "isin the tokens": lambda x: x * torch.isin(index(x) + 3, index(x)[:, 0]),
    "gather from the first tokens": lambda x: x.gather(1, index(x).T[:3]).T,
    "scatter to the first token": lambda x: x.scatter(1, COLUMNS[None], 9.0),
    "scatter from a table": lambda x: x.scatter(1, index(x)[:, :1], torch.arange(99.0)[:, None]),
    "index_put at every token's columns": lambda x: torch.ops.aten.index_put(
        x, [None, index(x)[:, 0] + 4], torch.tensor(9.0)
    ),
    "causal attention to constants": lambda x: F.scaled_dot_product_attention(
        x[None], TABLE[None], TABLE[None], is_causal=True
    )[0],
}
LOCAL = {
    "einsum": lambda x: torch.einsum("td,te->tde", x, x),
    "implicit einsum": lambda x: torch.einsum("...d,de", x, TABLE),
    "embedding": lambda x: F.embedding(index(x), TABLE),
    "isin": lambda x: x * torch.isin(index(x), COLUMNS),
    "gather": lambda x: x.gather(1, index(x)),
    "gather from a table": lambda x: TABLE.gather(0, index(x)),
    "scatter": lambda x: x.scatter(1, index(x)[:, :1], x),
    "index_put": lambda x: torch.ops.aten.index_put(x, [None, COLUMNS], x[:, :3]),
    "attention to constants": lambda x: F.scaled_dot_product_attention(
        x[None], TABLE[None], TABLE[None]
    )[0],
    "a product from the left": lambda x: (TABLE @ x.T).T,
    "tokens as a weight": lambda x: F.linear(TABLE, x).T,
    "a product with a vector": lambda x: x @ TABLE[0],
}


def is_local(function):
    """Whether it gives the same for any tokens together as for each alone."""
    x = torch.randn(30, 8, generator=torch.Generator().manual_seed(1))
    try:
        return torch.allclose(function(x), torch.cat(list(map(function, x.split(1)))), atol=1e-4)
    except (IndexError, RuntimeError):
        return False


def is_passed(function):
    table = torch.randn(2, 8)
    gm = capture(Decoder(nn.Identity(), lambda _, tokens: function(table[tokens[0]])), "Model")
    try:
        pipeline.verify_locality(pipeline.normalize(gm))
    except UnsupportedModelError as error:
        assert "position" in error.reason
        return False
    return True


@pytest.mark.parametrize("name", MIXING | LOCAL)
def test_a_rule_follows_from_the_arguments(name):
    function = (MIXING | LOCAL)[name]
    assert is_passed(function) == is_local(function) == (name in LOCAL)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["td", "te", "sd", "se"]), min_size=1, max_size=3),
    st.sampled_from(["t", "td", "tde"]),
)
def test_any_einsum(terms, result):
    terms = ["td", "te", *terms] if "e" in result else ["td", *terms]

    def function(x):
        return torch.einsum(f"{','.join(terms)}->{result}", *[x] * len(terms))

    assert is_passed(function) == is_local(function)
