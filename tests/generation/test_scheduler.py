"""The scheduler and the cache pool on the fake model, against each prompt alone."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.generation import scheduler
from .. import fake
from .serving import Served, text

BUDGET = 72


def alone(prompt, count, pin=0):
    return fake.reference_reply(prompt, count, BUDGET, pin)


def alone_on(engine, prompt, count, pin=0):
    """With recall there is no plain rule, so this is the engine's own reply, unscheduled."""
    cache = engine.prepare(None, [prompt], pins=[pin])
    ids = [int(engine.prefill(cache, [prompt]).argmax())]
    while len(ids) < count:
        ids.append(int(engine.decode(cache, ids[-1:]).argmax()))
    return ids


@pytest.fixture(autouse=True, scope="module")
def _small_chunks():
    with mock.patch.object(scheduler, "PREFILL_CHUNK", 32):
        yield


ARRIVAL = st.fixed_dictionaries(
    {
        "length": st.integers(1, 200),
        "count": st.integers(1, 20),
        "pin": st.integers(0, 5),
        "n": st.integers(1, 3),
        "steps": st.integers(0, 6),
        "follows": st.none() | st.integers(0, 9),  # goes on from an earlier request, if it can
        "aborts": st.none() | st.integers(0, 9),
    }
)


@settings(max_examples=60)
@given(st.lists(ARRIVAL, min_size=1, max_size=10), st.integers(1, 5))
def test_no_reply_depends_on_what_else_comes_goes_or_is_cached(arrivals, max_batch):
    served = Served(fake.engine(BUDGET), max_batch)
    prompts = []
    for number, arrival in enumerate(arrivals):
        prompt = text(arrival["length"], number)
        earlier = arrival["follows"]
        if earlier is not None and earlier < number:
            arrival["pin"] = arrivals[earlier]["pin"]
            prompt = [*prompts[earlier], *served.ids[earlier, 0], *prompt]
        prompts.append(np.array(prompt))
        served.ask(number, prompts[-1], arrival["count"], arrival["pin"], arrival["n"])
        for _ in range(arrival["steps"]):
            served.step()
        if arrival["aborts"] is not None and arrival["aborts"] <= number:
            served.scheduler.abort(arrival["aborts"])
    served.finish()

    aborted = {arrival["aborts"] for arrival in arrivals}
    for number, (arrival, prompt) in enumerate(zip(arrivals, prompts, strict=True)):
        expected = alone(prompt, arrival["count"], arrival["pin"])
        for choice in range(arrival["n"]):
            ids = served.ids[number, choice]
            assert ids == (expected[: len(ids)] if number in aborted else expected)
    assert (served.failed, served.pool.cache.batch_size) == ([], 0)


@given(st.lists(st.tuples(st.integers(1, 700), st.integers(1, 40)), min_size=2, max_size=4))
def test_with_recall_and_restarts_a_reply_is_the_same_among_others(requests):
    engine = fake.engine(BUDGET, recall=True, positions=256)
    served = Served(engine, 3)
    for number, (length, count) in enumerate(requests):
        served.ask(number, text(length, number), count)
    served.finish()
    for number, (length, count) in enumerate(requests):
        assert served.ids[number, 0] == alone_on(engine, text(length, number), count)


def test_others_decode_while_a_prompt_is_prefilled_and_only_running_rows_are_stepped():
    engine = fake.engine(BUDGET)
    served = Served(engine, 8)
    served.ask(0, text(5), 50)
    served.ask(1, text(200), 1)
    while not served.ids[1, 0]:
        served.step()
    assert len(served.ids[0, 0]) > 200 // 32
    assert {len(counts) for counts in engine.runner.steps} == {1}


def test_a_prompt_of_any_length_takes_few_steps():
    engine = fake.engine(BUDGET, recall=True, positions=256)
    served = Served(engine, 1)
    prompt = text(30 * 256)
    served.ask(0, prompt, 5)
    for _ in range(256 // 16):
        served.step()
    assert served.ids[0, 0] == alone_on(engine, prompt, 5)


def test_a_failure_stays_with_its_request():
    served = Served(fake.engine(BUDGET), 4)
    served.ask(0, text(20), 30)
    served.ask(1, text(20, 1), 30, suppress_tokens=range(fake.VOCAB))
    served.ask(2, text(20, 2), 30, pin=999)
    served.ask(3, text(20, 3), 30)
    served.finish()
    assert served.failed == [1, 2]
    assert [served.ids[n, 0] for n in (0, 3)] == [alone(text(20, n), 30) for n in (0, 3)]


def test_the_server_outlives_a_broken_step_but_a_rank_does_not():
    engine = fake.engine(BUDGET)
    served = Served(engine, 2)
    rank = Served(engine, 2, isolate_failures=False)
    for each in (served, rank):
        each.ask(0, text(20), 30)
        each.step()
    with mock.patch.object(engine.runner, "step", side_effect=MemoryError):
        served.step()
        with pytest.raises(MemoryError):
            rank.step()
    served.turn(1, text(20, 1))
    assert (served.failed, served.ids[1, 0]) == ([0], alone(text(20, 1), 6))
