"""Which tokens are drafted, and how many of them are worth verifying."""

import functools
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.runtime.drafts import lookup
from sh_compile.runtime.drafts.lengths import Prospect, choose_lengths
from sh_compile.runtime.drafts.lookup import Drafter
from sh_compile.runtime.step_costs import SAMPLES, TOKEN_COST, StepCosts
from sh_compile.runtime.tokens import NO_ID


def propose(text, most=15, end_ids=(), drafter=None):
    ids = np.array(text[:-1], np.int32)
    return (drafter or Drafter(end_ids)).propose(ids, text[-1], most)


def slow_matches(text):
    for stop in range(1, len(text)):
        lengths = range(1, min(stop, lookup.LONGEST_MATCH) + 1)
        if equal := [n for n in lengths if text[stop - n : stop] == text[-n:]]:
            yield stop, max(equal)


@settings(max_examples=100)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=100))
def test_every_match_is_found_with_its_length(text):
    assert lookup.find_matches(np.array(text)) == list(slow_matches(text))


def test_among_many_places_an_old_long_match_is_kept():
    text = [1, 2, 3, 4, 5, *[9, 4] * 1000, 1, 2, 3, 4]
    assert propose(text).tokens[0] == 5
    assert len(lookup.find_matches(np.zeros(100_000, np.int32))) == lookup.MOST_PLACES


def test_the_longer_match_wins_and_then_the_more_frequent():
    assert propose([1, 2, 3, 0, 2, 4, 0, 2, 4, 1, 2]).tokens[0] == 3
    assert propose([1, 2, 3, 1, 2, 3, 8, 1, 2, 4, 9, 1, 2]).tokens[0] == 3


def test_a_draft_stops_before_an_end_token_or_an_image():
    run = list(range(10, 30))
    assert propose([*run, 1, 2, 3, *run], end_ids=[3]).tokens == [1, 2]
    assert propose([*run, 1, NO_ID, 3, *run]).tokens == [1]
    assert propose([*run, 1, 2, 3, *run], most=1).tokens == [1]


def test_chances_follow_how_a_replys_guesses_have_fared():
    text = [1, 2, 3, 4, 1, 2]
    chances = []
    for outcome in (None, 3, 7):
        drafter = Drafter(())
        for _ in range(0 if outcome is None else 40):
            propose(text, drafter=drafter)
            drafter.learn(outcome)
        chances.append(sum(propose(text, drafter=drafter).chances[:1]))
    untried, lucky, unlucky = chances
    assert unlucky < 0.25 < untried < 0.75 < lucky


def prospect(chance, backlog=0):
    return Prospect(backlog, [chance ** (index + 1) for index in range(15)])


def lengths(*prospects, saving=statistics.fmean, costs=None):
    cost = functools.partial((costs or StepCosts(is_timed=True)).cost, len(prospects))
    return choose_lengths(list(prospects), cost, saving)


def test_surer_drafts_are_longer_and_a_backlog_raises_the_stakes():
    (poor,), (fair,), (sure,) = (lengths(prospect(chance)) for chance in (0.3, 0.7, 0.99))
    assert 0 == poor < fair < sure == 15
    assert lengths(prospect(0.6)) > lengths(prospect(0.6, backlog=12)) == [0]


def test_a_batch_pays_for_its_padding():
    sure, none = prospect(0.99), Prospect(0, [])
    assert lengths(sure, none, none, none) == [0] * 4
    assert lengths(sure, sure, sure, none)[0] > 0
    assert lengths(sure, sure, sure, none, saving=min) == [0] * 4
    assert min(lengths(sure, sure, sure, sure, saving=min)) > 0


def timed(costs, token_cost, rounds=SAMPLES):
    for _ in range(rounds):
        for width in (1, 2, 3, 5, 9):
            costs.observe(1, width, 1 + token_cost * (width - 1))
    return costs


@pytest.mark.parametrize("factor", [0.1, 1, 1.5])
def test_timing_changes_nothing_unless_the_assumption_is_far_too_low(factor):
    costs = timed(StepCosts(is_timed=True), factor * TOKEN_COST)
    assert costs.cost(1, 9) == StepCosts(is_timed=True).cost(1, 9)


def test_drafts_back_off_where_tokens_prove_dear_and_return_if_that_was_noise():
    costs = timed(StepCosts(is_timed=True), 2 * TOKEN_COST)
    assert lengths(prospect(0.55)) > lengths(prospect(0.55), costs=costs) == [0]
    assert lengths(prospect(0.55), costs=timed(costs, TOKEN_COST)) == lengths(prospect(0.55))
    assert lengths(prospect(0.99), costs=timed(costs, 1.5)) == [0]


def test_ranks_go_by_no_clock_and_risk_only_sure_drafts():
    costs = timed(StepCosts(is_timed=False), 0.9)
    assert lengths(prospect(0.7), costs=costs) == [0] < lengths(prospect(0.97), costs=costs)
