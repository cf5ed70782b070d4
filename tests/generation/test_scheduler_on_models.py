"""Replies in a batch that comes and goes, against transformers' ``generate`` on each alone."""

import numpy as np
import pytest
import torch

from sh_compile.generation import scheduler
from ..models import transformed
from .serving import Served, text

MODELS = {
    "restarts": ("nano", {"budget": 40, "recall": True}),
    "4 bits": ("rotary", {"budget": 72, "kv_bits": 4, "recall": False}),
    "hybrid": ("lfm2", {"budget": 40, "recall": True}),
}


def model(name):
    return transformed(MODELS[name][0], dtype=torch.float64, **MODELS[name][1])


def alone(lm, prompt, count, **options):
    tokens = torch.tensor(prompt)[None]
    options |= {"max_new_tokens": count, "eos_token_id": None, "do_sample": False}
    written = lm.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return written[0, len(prompt) :].tolist()


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 32)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("restarts", 16), ("4 bits", 3), pytest.param("hybrid", 5, marks=pytest.mark.slow)],
)
def test_a_reply_is_the_same_among_others_that_come_and_go(name, rows):
    lm = model(name)
    served = Served(lm.engine, rows)
    requests = np.random.default_rng(rows).integers([1, 1, 0, 0], [120, 25, 3, 5], (15, 4)).tolist()
    served.pool.warm_up(100)
    served.ask(99, text(130, 99), 60, n=2)
    for number, (length, count, pause, pin) in enumerate(requests):
        served.ask(number, text(length, number), count, pin)
        for _ in range(pause):
            served.step()
        if number % 5 == 4:
            served.scheduler.abort(number - 2)
    served.finish()
    assert served.ids[99, 0] == served.ids[99, 1] == alone(lm, text(130, 99), 60)
    for number in (0, 9, 14):
        length, count, _, pin = requests[number]
        assert served.ids[number, 0] == alone(lm, text(length, number), count, pin=pin)
    assert (served.failed, served.pool.cache.batch_size) == ([], 0)


@pytest.mark.parametrize("name", ["restarts", "4 bits"])
def test_a_later_turn_goes_on_from_the_prefix_cache(name):
    lm = model(name)
    served = Served(lm.engine, 3)
    cache = lm.new_cache()
    second = served.turn(0, text(70))
    served.ask(1, text(9, 1), 8, n=2)  # so that the cached row has to move
    served.finish()
    served.turn(2, second)
    assert served.ids[0, 0] == alone(lm, text(70), 6, cache=cache)
    assert served.ids[2, 0] == alone(lm, second, 6, cache=cache)
    assert served.reused == {0: 0, 1: 0, 2: 75}


def test_a_type_that_numpy_lacks():
    lm = transformed("rotary", 40, torch.bfloat16)
    served = Served(lm.engine, 1)
    served.turn(0, text(20))
    assert served.ids[0, 0] == alone(lm, text(20), 6)
