"""Replies with drafts against the same without, in a Session, the command line and the server."""

import dataclasses
import json
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sh_compile.cli import main
from sh_compile.generation import Request, SamplingParams
from .. import fake
from ..drafting import always_drafting
from . import scripted, tool_templates
from .parsing import TOOLS, calls_of
from .schemas import response_format
from .serving import Served, text

ABC = fake.byte_level_core().encode("abc").ids
# The fake model's logits are random. With three tokens to choose from, a third of all guesses hold.
FEW_TOKENS = {"suppress_tokens": [id_ for id_ in range(fake.VOCAB) if id_ not in ABC]}
SETTINGS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 60), "seed": st.integers(0, 9)},
    optional={
        "temperature": st.sampled_from([0.5, 2]),
        "top_p": st.just(0.8),
        "repetition_penalty": st.just(1.3),
        "frequency_penalty": st.just(0.1),
        "min_new_tokens": st.integers(0, 20),
        "eos_token_id": st.just(ABC[0]),
    },
)


def drafting_model(**options):
    model = fake.model(FEW_TOKENS, **options)
    always_drafting(model.engine)
    return model


@given(
    st.lists(st.tuples(st.text("abc", min_size=1, max_size=200), SETTINGS), min_size=1, max_size=3),
    st.sampled_from([None, "abca", "cc"]),
)
def test_a_session_writes_the_same_and_leaves_the_same_cache(rows, stop):
    session = scripted.session(drafting_model(recall=True, positions=160))
    prompts, per_row = map(list, zip(*rows, strict=True))
    outcomes = []
    for speculate in (True, False):
        cache = session.new_cache(len(prompts))
        options = {"cache": cache, "per_row": per_row, "stop_strings": stop}
        replies = session.generate(prompts, speculate=speculate, **options)
        said = [(x, x.ids, x.ended_by, x.evicted, x.recalled) for x in replies]
        outcomes.append((said, cache.sequences))
    assert outcomes[0] == outcomes[1]
    assert not any(reply.drafted for reply in replies)


@given(
    st.lists(st.tuples(st.integers(1, 120), st.integers(0, 5), SETTINGS), min_size=1, max_size=5)
)
def test_served_replies_and_their_logprobs_are_the_same_as_they_come_and_go(arrivals):
    def outputs(speculate):
        served = Served(always_drafting(fake.engine(72, recall=True)), 3, isolate_failures=False)
        events = []
        for number, (length, pause, settings) in enumerate(arrivals):
            params = SamplingParams(speculate=speculate, **FEW_TOKENS).updated(settings)
            prompt = np.array(ABC)[text(length, number) % 3]
            served.scheduler.add(Request(number, prompt, {0: params, 1: params}, num_logprobs=2))
            for _ in range(pause):
                events += served.scheduler.step()
        while served.scheduler.has_work:
            events += served.scheduler.step()
        replies = defaultdict(list)
        for x in events:
            replies[x.request_id, x.choice].append((x.logprobs, x.finish_reason, x.cache_use))
        return replies

    assert outputs(True) == outputs(False)


def copying_session(monkeypatch, reply, tokenizer=None):
    """Its model writes this reply, and its steps cost what is assumed."""
    tokenizer = tokenizer or scripted.tokenizer("byte-level")
    model = scripted.model(monkeypatch, tokenizer, lambda prompt: reply, budget=2000)
    model.engine.step_costs.observe = lambda *timing: None
    return scripted.session(model)


PASSAGE = "Six ferries crossed the river by day, and a seventh, with no lamp at all, by night."


def test_by_default_a_quotation_takes_few_steps_and_other_text_has_no_drafts(monkeypatch):
    session = copying_session(monkeypatch, f"{PASSAGE}</s>")
    reply = session.generate(f"Repeat: {PASSAGE}</s>")
    assert reply == PASSAGE and reply.drafted >= reply.accepted > 0.6 * len(reply.ids)
    decode_steps = len(reply.ids) - 1 - reply.accepted
    prefill_steps = len(session.engine.runner.steps) - decode_steps
    session.engine.runner.steps.clear()
    session.generate(f"Repeat: {PASSAGE}</s>", 1)
    assert len(session.engine.runner.steps) == prefill_steps

    unguessable = scripted.session(fake.model()).generate("Once", 200, eos_token_id=None)
    assert unguessable.drafted < 10


def test_a_stream_that_is_left_early_leaves_a_cache_to_go_on_from():
    session = scripted.session(drafting_model())
    prompt = "abcabbcacb" * 12
    whole = session.generate(prompt, 40, speculate=False)
    for pieces in range(1, 20):
        cache = session.new_cache()
        stream = session.stream(prompt, 40, cache=cache)
        said = "".join(next(stream) for _ in range(pieces))
        assert cache.seen[0] < len(prompt + said)
        assert said + session.generate(prompt + said, 40 - len(said), cache=cache) == whole


def test_a_schema_holds_though_the_drafts_break_it():
    session = scripted.session(fake.model())
    always_drafting(session.engine)
    items = {"enum": ["north", "northwest", "south"]}
    schema = response_format({"type": "array", "items": items, "minItems": 6, "maxItems": 6})
    prompt = '["northeast", "sour", "north", 7]'
    ours, plain = (
        session.generate(prompt, 200, response_format=schema, seed=1, temperature=1, speculate=x)
        for x in (True, False)
    )
    assert ours.ids == plain.ids and len(json.loads(ours)) == 6
    assert ours.drafted > ours.accepted > 0


def test_a_call_of_a_tool_is_drafted_from_an_earlier_one(monkeypatch):
    tokenizer = tool_templates.tokenizer("json in tags")
    call = {"name": TOOLS[0]["function"]["name"], "arguments": {"city": "Upper Sandusky"}}
    written = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    session = copying_session(monkeypatch, f"{written}</s>", tokenizer)
    chat = [{"role": "user", "content": f"As before: {json.dumps(call)}"}]
    ours, plain = (session.generate(chat, tools=TOOLS, speculate=x) for x in (True, False))
    assert calls_of(ours) == calls_of(plain) != [] and ours.accepted > 5


def test_the_command_line_prints_every_token_of_a_step(monkeypatch, capsys):
    printed = []
    for flags in ([], ["--no-speculate"]):
        model = drafting_model()
        monkeypatch.setattr("sh_compile.cli.generate.open_model", lambda *_, model=model: model)
        assert main(["generate", "fake", "--prompt", "abcab", *flags]) == 0
        printed.append(capsys.readouterr())
        assert (len(model.engine.runner.steps) == 128) == bool(flags)
    assert printed[0] == printed[1]


def test_the_servers_metrics_count_drafted_and_accepted_tokens():
    pytest.importorskip("openai")
    from ..server.running import in_process

    model = drafting_model()
    expected = scripted.session(dataclasses.replace(model)).generate("abcab", 50)
    with in_process(model) as server:
        create = server.client.completions.create
        reply = create(model="tiny", prompt="abcab", max_tokens=50, temperature=0)
        totals = {x.labels["kind"]: x.value for x in server.metrics() if "tokens_total" in x.name}
    assert reply.choices[0].text == expected and totals["written"] == 50
    assert (totals["drafted"], totals["accepted"]) == (expected.drafted, expected.accepted)
    assert expected.drafted > expected.accepted > 0
