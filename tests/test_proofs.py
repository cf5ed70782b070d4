"""What an export of one path and one row cannot show is proved, or the model is refused."""

import linecache

import pytest
import torch
import torch.nn.functional as F

import sh_compile
from sh_compile import UnsupportedModelError
from sh_compile.frontend import paths
from .forms import Experts
from .plain import Decoder
from .promises import assert_close, random_ids

slow = pytest.mark.slow


def transform(before, **settings):
    model = Decoder(layers=1, before=before)
    return model, sh_compile.transform(model, 64, backend="eager", **settings)


def cases(table, quick):
    return [x if x in quick else pytest.param(x, marks=slow) for x in table]


def add_expert(m, result, rows, weights, chosen, number):
    row, slot = torch.where(chosen == number)
    result.index_add_(0, row, m.experts[number](rows[row]) * weights[row, slot, None])


def picked_by_a_mask(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        mask = chosen == number
        tokens = mask.any(-1).nonzero().flatten()
        result.index_add_(0, tokens, expert(rows[tokens]) * weights[mask].view(-1, 1))
    return result


def masked_if_any(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number, expert in enumerate(m.experts):
        mask = chosen == number
        own = mask.any(dim=-1)
        if own.any():
            result[own] += expert(rows[own]) * weights[mask].unsqueeze(-1)
    return result


def choice_by_choice(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for choice in range(2):
        for number, expert in enumerate(m.experts):
            mask = chosen[:, choice] == number
            if mask.sum() == 0:
                continue
            result[mask] += weights[mask, choice : choice + 1] * expert(rows[mask])
    return result


def unless_empty(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    hot = F.one_hot(chosen, 4).permute(2, 1, 0)
    for number, expert in enumerate(m.experts):
        slot, row = torch.where(hot[number])
        if row.shape[0] == 0:
            continue
        y = expert(rows[None, row].reshape(-1, rows.shape[1]))
        result = result.index_add(0, row, y * weights[row, slot, None])
    return result


def counting_for_nothing(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    busy = []
    for number in range(4):
        if (chosen == number).sum().item() > 0:
            busy.append(number)
            add_expert(m, result, rows, weights, chosen, number)
    return result


def asserts_unless_compiling(x):
    assert torch.compiler.is_compiling() or x.isfinite().all()
    return x


def raises_unless_compiling(x):
    if not torch.compiler.is_compiling() and x.isnan().any():
        raise ValueError("not a number")
    return x


def asks_for_one_row_in_vain(x):
    return x.sin() if len(x) == 1 else torch.sin(x)


def takes_one_row(x):
    assert len(x) == 1
    return x


PROVED = {
    **{
        loop.__name__: lambda loop=loop: Experts(loop)
        for loop in (picked_by_a_mask, masked_if_any, choice_by_choice, unless_empty)
    },
    "counting_for_nothing": lambda: Experts(counting_for_nothing),
    "asserts_unless_compiling": lambda: asserts_unless_compiling,
    "raises_unless_compiling": lambda: raises_unless_compiling,
    "asks_for_one_row_in_vain": lambda: asks_for_one_row_in_vain,
    "takes_one_row": lambda: takes_one_row,
    "a view without a rule": lambda: lambda x: x.ravel().sin().view_as(x),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", cases(PROVED, ["picked_by_a_mask", "raises_unless_compiling"]))
def test_is_proved_and_right_also_where_experts_are_idle(name):
    model, lm = transform(PROVED[name]())
    for length in (1, 2, 50):
        tokens = random_ids(3, length, seed=length)
        assert_close(lm(tokens).logits, torch.cat([model(row[None]) for row in tokens]))


def does_more(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number in range(4):
        if (chosen == number).any():  # here
            result = result + 1e-7
            add_expert(m, result, rows, weights, chosen, number)
    return result


def does_something_else(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number in range(4):
        if (chosen == number).any():  # here
            add_expert(m, result, rows, weights, chosen, number)
        elif rows.shape[0] > 5000:
            result = -result
    return result


def asks_about_another(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number in range(4):
        if (chosen == number // 2 * 2).any():  # here
            add_expert(m, result, rows, weights, chosen, number)
    return result


def asks_about_first_choices(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    for number in range(4):
        if (chosen[:, 0] == number).any():  # here
            add_expert(m, result, rows, weights, chosen, number)
    return result


def divides_by_the_busy(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    busy = chosen.unique().tolist()  # here
    for number in busy:
        add_expert(m, result, rows, weights, chosen, number)
    return result / len(busy)


def minds_one_combination(m, rows, weights, chosen):
    result = torch.zeros_like(rows)
    idle = 0
    for number in range(4):
        if (chosen == number).any():  # here
            add_expert(m, result, rows, weights, chosen, number)
        else:
            idle += 2**number
    return -result if idle == 0b1011 else result


def differs_unless_compiling(x):
    if not torch.compiler.is_compiling() and (x > 99).any():  # here
        return -x
    return x


def asserts_on_its_tokens(x):
    assert (x < 99).all()  # here
    return x


def loops_on_its_tokens(x):
    while (x > 99).any():  # here
        x = x / 2
    return x


TRAPS = (
    does_more,
    does_something_else,
    asks_about_another,
    asks_about_first_choices,
    divides_by_the_busy,
    minds_one_combination,
)
BRANCHING = {
    **{loop.__name__: lambda loop=loop: Experts(loop) for loop in TRAPS},
    "differs_unless_compiling": lambda: differs_unless_compiling,
    "asserts_on_its_tokens": lambda: asserts_on_its_tokens,
    "loops_on_its_tokens": lambda: loops_on_its_tokens,
}


@pytest.mark.parametrize("name", cases(BRANCHING, ["does_more", "differs_unless_compiling"]))
def test_a_branch_that_may_change_the_logits_is_refused_at_its_line(name):
    with pytest.raises(UnsupportedModelError, match="branches or loops") as caught:
        transform(BRANCHING[name]())
    file, _, number = caught.value.line.rpartition(":")
    assert linecache.getline(file, int(number)).endswith("# here\n")


@pytest.mark.parametrize("count", [1, 2, 3, 8, 100])
def test_each_decision_is_flipped_without_each_other(count):
    sets = list(paths._separating(count))
    assert set().union(*sets) == set(range(count)) and len(sets) <= count.bit_length() + 2
    pairs = ((a, b) for a in range(count) for b in range(count) if a != b)
    assert all(any(a in one and b not in one for one in sets) for a, b in pairs)


def row_by_row(x):
    return torch.stack([row * (1 + number // 100) for number, row in enumerate(x)])


def test_a_loop_over_the_rows_is_refused_until_call_says_that_each_is_alone():
    with pytest.raises(UnsupportedModelError, match=r"loops over the rows.*model\(ids\[:1\]\)"):
        transform(row_by_row)
    model, lm = transform(row_by_row, call=lambda model, ids: model(ids[:1]))
    tokens = random_ids(2, 20)
    assert_close(lm(tokens).logits, model(tokens))
