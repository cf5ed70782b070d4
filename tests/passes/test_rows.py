"""The static verifier for batches alone, against running each row on its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sh_compile.errors import UnsupportedModelError
from sh_compile.frontend.decoder import Decoder
from sh_compile.frontend.rows import prove_rows
from sh_compile.frontend.tracing import Tracing

TABLE = torch.randn(50, 8, generator=torch.Generator().manual_seed(0))


def written_through_a_view(x):
    y = x.clone()
    y[..., :2].add_(x.sum(0)[..., :2])
    return y


def with_a_loss_that_is_not_returned(x):
    x.mean()
    return x


def for_an_expert(x, then=torch.sin, order=lambda x: x.flatten(0, 1)):
    rows = x.flatten(0, 1)
    (own,) = torch.where(order(x)[:, 0] > 0)
    return rows.index_add(0, own, then(rows[own])).view_as(x)


def written_flat(x):
    y = torch.zeros_like(x)
    rows = x.flatten(0, 1)
    y.view(-1, 8)[rows[:, 0] > 0] = rows[rows[:, 0] > 0].sin()
    return x + y


def by_coordinates(x, then=lambda y, row: y):
    y = x.clone()
    row, token = (x[..., 0] > 0).nonzero().unbind(1)
    y[row, token] = then(x[row, token].sin(), row)
    return y


def in_groups(x, back=lambda order: order):
    signs = (x[..., 0] > 0).long()
    order = signs.flatten().argsort()
    counts = F.one_hot(signs, 2).sum((0, 1)).tolist()
    a, b = x.flatten(0, 1)[order].split(counts)
    return x.flatten(0, 1).index_add(0, back(order), torch.cat([a.sin(), b[:].cos()])).view_as(x)


def chosen_rows(x, then):
    y = x.clone()
    is_chosen = torch.ones(len(x)) == 1
    y[is_chosen] = then(x[is_chosen])
    return y


# Of x [B, T, 8].
DEPENDENT = {
    "sum": lambda x: x + x.sum(0),
    "softmax": lambda x: x.softmax(0),
    "running sum": lambda x: x.cumsum(0),
    "flip": lambda x: x.flip(0),
    "first row": lambda x: x - x[0],
    "einsum": lambda x: torch.einsum("btd,ctd->btd", x, x),
    "attention among rows": lambda x: F.scaled_dot_product_attention(
        *[x.transpose(0, 1)] * 3
    ).transpose(0, 1),
    "reshape for transpose": lambda x: x.transpose(0, 1).reshape(x.shape),
    "count": lambda x: x * x.shape[0],
    "count of elements": lambda x: x / x.numel(),
    "count by len": lambda x: x + len(x),
    "count in a tensor": lambda x: x + torch.full([], x.shape[0]),
    "count of ones": lambda x: x + torch.ones(x.shape[0]).sum(),
    "row's number": lambda x: x + torch.arange(len(x))[:, None, None],
    "row's number in a product": lambda x: x + 3 * torch.arange(len(x))[:, None, None],
    "after what has no rule": lambda x: torch.fft.fft(x).abs() + x.sum(0),
    "table by row": lambda x: x + TABLE[torch.arange(len(x)), None],
    "table cut to the rows": lambda x: x + TABLE[: len(x), None],
    "written through a view": written_through_a_view,
    "branch": lambda x: -x if len(x) > 8 else x,
    "a path for one row": lambda x: x.sin() if len(x) == 1 else x,
    "selected by another row": lambda x: for_an_expert(
        x, order=lambda x: x.transpose(0, 1).flatten(0, 1)
    ),
    "selected and pooled": lambda x: for_an_expert(x, lambda y: y.cumsum(0)),
    "selected with its row's number": lambda x: by_coordinates(x, lambda y, row: y + row[:, None]),
    "sorted and put back in order": lambda x: in_groups(x, back=lambda order: order.sort().values),
    "rows sorted": lambda x: x[x[:, 0, 0].argsort()],
    "chosen rows pooled": lambda x: chosen_rows(x, lambda y: y - y.mean(0)),
}
INDEPENDENT = {
    "mean over time": lambda x: x - x.mean(1, keepdim=True),
    "flattened": lambda x: (x.flatten(0, 1) @ TABLE[:8]).view(len(x), -1, 8),
    "time first": lambda x: x.transpose(0, 1).flatten(0, 1).sin().view(13, -1, 8).transpose(0, 1),
    "a row of a mask": lambda x: x * torch.ones_like(x)[0],
    "each picks itself": lambda x: x[torch.arange(len(x))[:, None], torch.arange(13).flip(0)],
    "a repeated table": lambda x: x + TABLE[:13].repeat(len(x), 1, 1),
    "selected for an expert": for_an_expert,
    "selected and written through a view": written_flat,
    "selected by coordinates": by_coordinates,
    "sorted by expert": in_groups,
    "rows chosen by a constant": lambda x: chosen_rows(x, torch.sin),
    "dead code": with_a_loss_that_is_not_returned,
}


def prove(function):
    decoder = Decoder(nn.Identity(), lambda _, tokens: function(TABLE[tokens]))
    return prove_rows(Tracing(decoder), decoder, "Model")


@pytest.mark.parametrize("name", DEPENDENT | INDEPENDENT)
def test_a_rule_follows_from_the_arguments(name):
    function = (DEPENDENT | INDEPENDENT)[name]
    x = torch.randn(9, 13, 8)
    alone = torch.cat(list(map(function, x.split(1))))
    assert torch.allclose(function(x), alone, atol=1e-5) == (name in INDEPENDENT)
    if name in INDEPENDENT:
        assert prove(function)
    else:
        with pytest.raises(UnsupportedModelError, match="rows"):
            prove(function)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.fft.fft(x).real, "has no rule"),
        (lambda x: torch.stack([row.sin() for row in x]), "loops over the rows"),
    ],
)
def test_what_cannot_be_proved_is_refused(function, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        prove(function)
