"""Replies in a batch that comes and goes, against ``generate`` on each prompt alone."""

import functools
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.generation import SamplingParams
from sh_compile.server import Scheduler, scheduler
from sh_compile.server.places import Places
from sh_compile.server.scheduler import Failure, Work
from .. import plain
from ..models import transformed
from ..promises import assert_close, random_ids

MODELS = {
    "restarts": ("nano", {"budget": 40, "recall": True}),
    "4 bits": ("rotary", {"budget": 72, "kv_bits": 4}),
    "hybrid": ("lfm2", {"budget": 40, "recall": True}),
}


@functools.cache
def model(name="restarts"):
    return transformed(MODELS[name][0], dtype=torch.float64, **MODELS[name][1])


def text(length, seed=0):
    return random_ids(length, seed=seed).numpy()


def alone(lm, prompt, count, **options):
    tokens = torch.tensor(prompt)[None]
    options |= {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    written = lm.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return written[0, len(prompt) :].tolist()


class Served(Scheduler):
    def __init__(self, lm, rows, **options):
        super().__init__(lm.engine, None, rows, self.note, **options)
        self.ids = defaultdict(list)
        self.reused = {}
        self.failed = []

    def note(self, event):
        if isinstance(event, Failure):
            self.failed.append(event.request)
        else:
            self.ids[event.request, event.choice].append(event.logprobs[0][0])
            self.reused[event.request] = event.reused

    def ask(self, request, prompt, count, pin=0, n=1, **others):
        choices = dict.fromkeys(range(n), SamplingParams(max_new_tokens=count, **others))
        self.add(Work(request, prompt, choices, pin, alternatives=0))

    def finish(self):
        while not self.is_idle:
            self.round()

    def turn(self, request, prompt, count=6, **options):
        self.ask(request, prompt, count, **options)
        self.finish()
        return np.concatenate([prompt, self.ids[request, 0], text(9, request)])


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(scheduler, "PIECE", 32)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("restarts", 16), ("4 bits", 3), pytest.param("hybrid", 5, marks=pytest.mark.slow)],
)
def test_a_reply_is_the_same_among_others_that_come_and_go(name, rows):
    served = Served(lm := model(name), rows)
    prompts = {}
    requests = np.random.default_rng(rows).integers([1, 1, 0, 0], [120, 25, 3, 5], (15, 4)).tolist()
    served.warm_up()
    served.ask(99, watched := text(130, 99), 60, n=2)
    for number, (length, count, pause, pin) in enumerate(requests):
        served.ask(number, prompts.setdefault(number, text(length, number)), count, pin)
        for _ in range(pause):
            served.round()
        if number % 5 == 4:
            served.drop(number - 2)
    served.finish()
    assert served.ids[99, 0] == served.ids[99, 1] == alone(lm, watched, 60)
    for number in (0, 9, 14):
        _, count, _, pin = requests[number]
        assert served.ids[number, 0] == alone(lm, prompts[number], count, pin=pin)
    assert (served.failed, served.places.batch.batch_size) == ([], 0)


@given(st.lists(st.integers(-4, 3), max_size=14))
def test_no_row_is_overwritten_by_one_that_comes_or_goes(moves):
    """A negative move adds a row, and another ends one."""
    lm = model("4 bits")
    texts = []
    places = Places(lm.engine, 4)
    for seed, move in enumerate(moves):
        if move < 0 and not places.is_full:
            places.start(new := text(-20 * move, seed), pin=0)
            places.reader.copy_rows([0], read(tuple(new)), [0])
            places.join()
            texts.append(new)
        elif 0 <= move < len(texts):
            places.leave(move, texts[move])
            texts[move] = texts[-1]
            texts.pop()
    held = [(x, places.batch, row) for row, x in enumerate(texts)]
    for tokens, cache, row in held + [(*kept, 0) for kept in places.kept.values()]:
        assert_close(
            following(cache.select_rows([row])), following(read(tuple(tokens)).clone()), 1e-9
        )


@functools.cache
def read(tokens):
    return model("4 bits")(torch.tensor([tokens]), logits_to_keep=1).cache


def following(cache):
    return model("4 bits")(torch.tensor([[1]]), cache=cache).logits


def test_a_type_that_numpy_lacks():
    served = Served(lm := transformed("rotary", 40, torch.bfloat16), 1)
    served.turn(0, text(20))
    assert served.ids[0, 0] == alone(lm, text(20), 6)


def test_others_write_while_a_prompt_is_read_and_only_running_rows_are_stepped():
    served = Served(lm := model("4 bits"), 8)
    served.ask(0, text(5), 50)
    served.ask(1, text(200), 1)
    with mock.patch.object(lm.engine.runner, "step", wraps=lm.engine.runner.step) as step:
        while not served.ids[1, 0]:
            served.round()
    assert len(served.ids[0, 0]) > 200 // 32
    assert {len(call.args[0].tokens) for call in step.call_args_list} == {1}


def test_a_prompt_of_any_length_takes_few_rounds():
    served = Served(model(), 1)
    prompt = text(30 * plain.POSITIONS)
    served.ask(0, prompt, 5)
    for _ in range(plain.POSITIONS // 16):
        served.round()
    assert served.ids[0, 0] == alone(model(), prompt, 5)


@pytest.mark.parametrize("name", ["restarts", "4 bits"])
def test_a_later_turn_goes_on_from_the_cache_that_was_kept(name):
    served = Served(lm := model(name), 3)
    cache = lm.new_cache()
    second = served.turn(0, first := text(70))
    served.ask(1, text(9, 1), 8, n=2)  # so that kept rows have to move
    served.finish()
    served.turn(2, second)
    assert served.ids[0, 0] == alone(lm, first, 6, cache=cache)
    assert served.ids[2, 0] == alone(lm, second, 6, cache=cache)
    assert served.reused == {0: 0, 1: 0, 2: 75}


def test_a_kept_row_moves_out_of_the_batchs_way_and_the_oldest_is_given_up():
    served = Served(lm := model("4 bits"), 3)
    turns = [served.turn(number, text(80, number)) for number in range(3)]
    served.turn(3, text(5, 3))
    for number in (2, 0):
        served.turn(10 + number, turns[number])
        assert served.ids[10 + number, 0] == alone(lm, turns[number], 6)
    assert (served.reused[12], served.reused[10]) == (85, 0)


def test_only_a_prompt_that_holds_all_of_a_kept_text_gets_its_cache():
    served = Served(model(), 8)
    second = served.turn(0, text(70))
    edited = second.copy()
    edited[74] ^= 1
    served.turn(1, edited)
    served.turn(2, second[:60])
    served.turn(3, second[:75])
    served.turn(4, second, pin=3)
    assert set(served.reused.values()) == {0}
    assert served.ids[1, 0] == alone(model(), edited, 6)


def test_a_failure_stays_with_its_request():
    served = Served(lm := model("4 bits"), 4)
    served.ask(0, text(20), 30)
    served.ask(1, text(20, 1), 30, suppress_tokens=range(lm.engine.bounds.vocab_size))
    served.ask(2, text(20, 2), 30, pin=999)
    served.ask(3, text(20, 3), 30)
    served.finish()
    assert served.failed == [1, 2]
    assert [served.ids[n, 0] for n in (0, 3)] == [alone(lm, text(20, n), 30) for n in (0, 3)]


def test_the_server_outlives_a_broken_step_but_a_rank_does_not():
    lm = model("4 bits")
    served = Served(lm, 2)
    rank = Served(lm, 2, recovers=False)
    for each in (served, rank):
        each.ask(0, text(20), 30)
        each.round()
    with mock.patch.object(lm.engine.runner, "step", side_effect=MemoryError):
        served.round()
        with pytest.raises(MemoryError):
            rank.round()
    served.turn(1, text(20, 1))
    assert (served.failed, served.ids[1, 0]) == ([0], alone(lm, text(20, 1), 6))
