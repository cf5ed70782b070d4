"""Positions from any ``arange``, and the lengths at which an index leaves its table."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.ops.formula import KEY, LENGTH, QUERY
from sh_compile.passes import pipeline, whole_sequence
from sh_compile.passes.analysis.algebra import call
from sh_compile.passes.analysis.positions import table_ends
from sh_compile.passes.ir import facts
from ..plain import scored
from ..promises import assert_close, random_ids
from .checks import after, one_layer

SIZE = 12
slopes = st.integers(-2, 2)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.tuples(slopes, slopes, slopes), st.integers(-SIZE + 2, SIZE - 3))
def test_an_affine_index_ends_where_trying_every_pair_says(by, offset):
    index = offset
    for variable, slope in zip((QUERY, KEY, LENGTH), by, strict=True):
        index = call("add", index, call("mul", variable, slope))

    def holds(length):
        pairs = itertools.product(range(length), repeat=2)
        read = [by[0] * query + by[1] * key + by[2] * length + offset for query, key in pairs]
        wraps = by[2] and any((at < 0) != (by[2] + offset < 0) for at in read)
        return all(-SIZE <= at < SIZE for at in read) and not wraps

    expected = next((length - 1 for length in range(1, 3 * SIZE) if not holds(length)), None)
    assert min(table_ends(call("table", 0, index), [torch.zeros(SIZE)]), default=None) == expected


@pytest.mark.parametrize(
    ("first", "limit"),
    [(lambda length: 100 - length, 100), (lambda length: length, 150)],
    ids=["it wraps round", "it runs out early"],
)
def test_a_linear_bias_that_moves_with_the_length_has_its_limit(first, limit):
    bias = torch.arange(300.0) / 8

    def biased(scores, distances):
        return scores + bias[torch.arange(scores.shape[-1]) + first(scores.shape[-1])]

    gm = after([pipeline.canonicalize], one_layer(scored(biased), learned=False))
    assert facts(gm).limit.tokens == limit


@pytest.mark.parametrize(
    "positions",
    [
        lambda length: torch.arange(-3, length - 3),
        lambda length: torch.arange(5, 5 + 2 * length, 2),
        lambda length: torch.arange(0, -length, -1),
    ],
    ids=["from below zero", "in steps of two", "downwards"],
)
def test_a_step_goes_on_with_any_arange(positions):
    model = one_layer(before=lambda x: x + positions(x.shape[1]).sin()[:, None], learned=False)
    step = after([pipeline.canonicalize, pipeline.make_step], model)
    tokens = random_ids(1, 40)
    logits, _ = step(*whole_sequence(step, tokens[0], torch.arange(40)))
    assert_close(logits, model(tokens)[0])
