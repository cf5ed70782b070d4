"""Shared prefixes on the fake model, whose reply changes with any slot of its cache."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .. import fake
from . import scripted
from .serving import Served, text
from .test_scheduler import BUDGET, alone, alone_on

LATER_PROMPT = st.fixed_dictionaries(
    {
        "follows": st.integers(0, 9),  # an earlier request, whose prompt and reply it begins with
        "cut": st.sampled_from([0, 0, 3, 9, 30, 100]),  # of their last tokens
        "added": st.integers(1, 120),
        "system": st.sampled_from([0, 20, 150]),
        "steps": st.integers(0, 30),
    }
)


@settings(max_examples=25)
@given(
    st.integers(20, 500), st.lists(LATER_PROMPT, max_size=6), st.integers(1, 3), st.integers(0, 2)
)
def test_a_hit_never_changes_a_reply(length, later, max_batch, spare_rows):
    engine = fake.engine(BUDGET, recall=True, positions=256)
    served = Served(engine, max_batch, spare_rows=spare_rows)
    prompts = [text(length)]
    served.turn(0, prompts[0], 9, pin=5)
    for number, each in enumerate(later, 1):
        earlier = each["follows"] % number
        history = [*prompts[earlier], *served.ids[earlier, 0]]
        kept = history[: max(len(history) - each["cut"], 0)]
        prompts.append(np.array([*kept, *text(each["added"], number)]))
        served.ask(number, prompts[-1], 9, pin=5, system=each["system"])
        for _ in range(each["steps"]):
            served.step()
    served.finish()
    for number, prompt in enumerate(prompts):
        assert served.ids[number, 0] == alone_on(engine, prompt, 9, pin=5)
    rows = [prefix.row for prefix in served.pool.prefixes]
    assert len(rows) == len(set(rows)) <= max_batch + spare_rows


@pytest.mark.parametrize("recall", [False, True])
@pytest.mark.parametrize("max_batch", [1, 8])
def test_questions_about_a_document_are_fast_from_the_second_on(recall, max_batch):
    served = Served(fake.engine(BUDGET, recall), max_batch)
    for number, length in enumerate([90, 2, 40, 9, 70, 1, 100, 20, 5, 30]):
        served.ask(number, np.append(text(1000), text(length, number + 1)), 40)
    served.finish()
    assert served.reused[0] == 0 and min(served.reused[n] for n in range(1, 10)) > 850


def test_prompts_that_branch_early_leave_a_checkpoint_there():
    served = Served(fake.engine(BUDGET), 4)
    for number in range(3):
        served.turn(number, np.concatenate([text(100), [number], text(200, number)]))
    assert served.reused == {0: 0, 1: 0, 2: 100}


def test_the_system_message_outlives_the_conversations_that_begin_with_it():
    served = Served(fake.engine(BUDGET), 1, spare_rows=3)
    for number in range(6):
        served.turn(number, np.append(text(40), text(50, number + 1)), pin=40, system=40)
    assert list(served.reused.values()) == [0] + [40] * 5


def test_a_long_conversation_does_not_push_out_the_others():
    served = Served(fake.engine(BUDGET), 3)
    waiting = served.turn(0, text(80))
    prompt = text(80, 1)
    for number in range(1, 9):
        prompt = np.append(served.turn(number, prompt), text(30, number))
    served.turn(9, waiting)
    assert (served.reused[9], served.ids[9, 0]) == (85, alone(waiting, 6))


def test_only_a_request_with_the_same_pin_and_salt_reuses_a_checkpoint():
    served = Served(fake.engine(BUDGET), 8)
    second = served.turn(0, text(70))
    served.turn(1, second, pin=3)
    served.turn(2, second, salt="another")
    served.turn(3, second)
    assert served.reused == {0: 0, 1: 0, 2: 0, 3: 75}


def test_a_reply_tells_what_was_evicted_and_every_span_that_was_back():
    session = scripted.session(fake.model(recall=True))
    short = session.generate("a", 5)
    assert (short.evicted, short.recalled) == (0, [])

    prompt = np.random.default_rng(0).integers(1, fake.VOCAB, 600)
    cache = session.engine.prepare(None, [prompt])
    logits = session.engine.prefill(cache, [prompt])
    back = set()
    for step in range(200):
        if step:
            logits = session.engine.decode(cache, [int(logits.argmax())])
        back.update(index for span in cache.recalled[0] for index in range(*span))
    reply = session.generate(prompt, 200, eos_token_id=None)
    assert back and {index for span in reply.recalled for index in range(*span)} == back
    assert reply.evicted == 799 - (cache.positions(0) >= 0).sum()
