"""The mask prover, against trying every pair of positions."""

import math

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.ops.formula import KEY, QUERY, SCORE, Apply, evaluate
from sh_compile.passes.analysis.masks import FAR, MaskProver

SIZE = 40
AT = torch.arange(SIZE)
GAP = AT[:, None] - AT
DISTANCE = Apply("sub", (QUERY, KEY))
ORDERS = st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"])
SMALL = st.integers(-12, 12)


def node(op):
    return lambda *args: Apply(op, args)


def compare(order, *args):
    return Apply(order, args)


def in_one_span(size):
    return Apply("eq", tuple(Apply("floor_divide", (at, size)) for at in (QUERY, KEY)))


def tables(seed):
    """A band with one entry flipped, and the band turned over."""
    rng = np.random.default_rng(seed)
    band = (GAP >= 0) & (int(rng.integers(1, 2 * SIZE)) > GAP)
    flawed = band.clone()
    flawed[tuple(rng.integers(SIZE, size=2))] ^= True
    return [flawed, band.T]


numbers = st.one_of(
    st.sampled_from([DISTANCE, Apply("abs", (DISTANCE,)), Apply("neg", (DISTANCE,)), QUERY, KEY]),
    st.builds(node("mul"), st.just(DISTANCE), SMALL),
    st.builds(node("sub"), st.builds(node("mul"), st.just(QUERY), SMALL), st.just(KEY)),
    st.builds(node("remainder"), st.just(DISTANCE), st.integers(2, 5)),
)
conditions = st.recursive(
    st.one_of(
        st.just(Apply("le", (KEY, QUERY))),
        st.builds(compare, ORDERS, numbers, SMALL),
        st.builds(compare, ORDERS, st.just(KEY), st.builds(node("add"), st.just(QUERY), SMALL)),
        st.builds(in_one_span, st.integers(1, 12)),
        st.sampled_from([Apply("table", (0, QUERY, KEY)), Apply("table", (1, KEY, QUERY))]),
    ),
    lambda inner: st.one_of(
        st.builds(node("bitwise_and"), inner, inner),
        st.builds(node("bitwise_or"), inner, inner),
        st.builds(node("bitwise_not"), inner),
    ),
    max_leaves=4,
)
WAYS_TO_HIDE = [
    lambda shown: Apply("where", (shown, SCORE, -math.inf)),
    lambda shown: Apply("add", (SCORE, Apply("where", (shown, 0.0, -1e9)))),
    lambda shown: Apply("sub", (SCORE, Apply("where", (shown, 0.0, 1e4)))),
    lambda shown: Apply("add", (SCORE, Apply("where", (shown, 0.0, -5.0)))),  # hides nothing
]
masks = st.builds(lambda way, shown: way(shown), st.sampled_from(WAYS_TO_HIDE), conditions)


def scores(formula, given):
    variables = {"score": torch.ones(SIZE, SIZE), "query": AT[:, None], "key": AT}
    return evaluate(formula, variables, given, (-1, 1, 1)).expand(SIZE, SIZE)


@settings(max_examples=600)
@given(masks, st.integers(0, 99), st.integers(-SIZE, SIZE), st.integers(0, SIZE))
def test_what_is_proved_holds_at_every_pair(mask, seed, near, reach):
    prover = MaskProver(mask, tables(seed))
    expected = scores(mask, tables(seed))
    shown = expected > -9000
    between = (near <= GAP) & (near + reach >= GAP)
    simplified = scores(prover.assume(near, near + reach), tables(seed))
    assert torch.equal(simplified[between], expected[between])
    assert not (prover.hides(near, near + reach) and shown[between].any())
    assert not (prover.hides(-FAR, -1) and shown[GAP < 0].any())
    assert not shown[prover.find_window() <= GAP].any()
    if span := prover.find_span():
        assert not shown[(GAP >= 0) & (AT[:, None] // span != AT // span)].any()


@given(st.integers(1, 10**6), st.sampled_from(WAYS_TO_HIDE[:3]), st.booleans())
def test_a_window_is_found_exactly(window, way, as_spans):
    near = in_one_span(window) if as_spans else Apply("lt", (DISTANCE, window))
    prover = MaskProver(way(Apply("bitwise_and", (Apply("le", (KEY, QUERY)), near))), [])
    assert prover.hides(-FAR, -1) and not prover.hides(0, 0)
    assert (prover.find_window(), prover.find_span()) == (window, window if as_spans else None)
