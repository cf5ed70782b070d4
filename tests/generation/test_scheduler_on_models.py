"""Replies in a batch that comes and goes, against transformers' ``generate`` on each alone."""

import numpy as np
import pytest
import torch

from sh_compile.generation import Request, SamplingParams, scheduler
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


@pytest.mark.parametrize(
    "name", ["restarts", "4 bits", pytest.param("hybrid", marks=pytest.mark.slow)]
)
def test_a_hit_gives_the_reply_of_a_cold_prompt(name):
    lm = model(name)
    served = Served(lm.engine, 3)
    document = text(100)
    prompts = [served.turn(0, document)]
    prompts += [np.append(document[:90], text(length, length)) for length in (12, 3, 30)]
    served.ask(9, text(9, 1), 8, n=3)  # so that the checkpoints have to move
    served.finish()
    for number, prompt in enumerate(prompts, 1):
        served.turn(number, prompt, 12)
        assert served.ids[number, 0] == alone(lm, prompt, 12)
        assert bool(served.cache_use[number].recalled) == MODELS[name][1]["recall"]
    assert sum(served.reused[number] > 72 for number in (1, 2, 3, 4)) >= 3  # past the budget


@pytest.mark.parametrize("name", ["restarts", "4 bits"])
def test_a_prompts_scores_are_those_of_the_forward_pass_and_change_no_reply(name):
    lm = model(name)
    prompt = text(150)
    served = Served(lm.engine, 1)
    request = Request(0, prompt, {0: SamplingParams(max_new_tokens=9)}, num_prompt_logprobs=2)
    served.scheduler.add(request)
    outputs = []
    while served.scheduler.has_work:
        outputs += served.scheduler.step_or_raise()
    assert [output.token for output in outputs] == alone(lm, prompt, 9)

    expected = lm(torch.tensor(prompt)[None]).logits[0, :-1].log_softmax(1)
    scores = outputs[0].prompt_logprobs
    assert scores.ids.tolist() == np.column_stack([prompt[1:], expected.topk(2).indices]).tolist()
    np.testing.assert_allclose(scores.values, np.take_along_axis(expected.numpy(), scores.ids, 1))


def test_a_type_that_numpy_lacks():
    lm = transformed("rotary", 40, torch.bfloat16)
    served = Served(lm.engine, 1)
    served.turn(0, text(20))
    assert served.ids[0, 0] == alone(lm, text(20), 6)
