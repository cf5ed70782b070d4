"""The scan that bounds a body's cost changes nothing that a client sends."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sh_compile.server.body import FEWEST_ELEMENTS, parse_body
from sh_compile.server.errors import ApiError
from sh_compile.server.protocol import ChatRequest, CompletionRequest

LOOKALIKES = ['"', "\\", '\\"', str([1] * 20), "[", ",", "🐕"]
TEXTS = st.lists(st.sampled_from(LOOKALIKES), min_size=1, max_size=6).map("".join)
IDS = st.lists(st.integers(0, 99) | st.integers(-1, 2**32), min_size=1, max_size=3).flatmap(
    lambda ids: st.sampled_from([ids, ids * 20])
)
MANY = FEWEST_ELEMENTS // 4


def parsed(text, kind=CompletionRequest):
    return parse_body(bytearray(text.encode()), kind, max_body=2**22)


@settings(max_examples=100)
@given(st.lists(TEXTS, min_size=1) | st.lists(IDS, min_size=1), st.sampled_from([None, 1]))
def test_prompts_are_those_that_were_sent(prompts, indent):
    for given_prompt, expected in ((prompts, prompts), (prompts[0], prompts[:1])):
        fields = {"metadata": [7] * 30, "user": "\\", "prompt": given_prompt}
        found = parsed(json.dumps(fields, indent=indent)).prompts()
        assert [x.tolist() if isinstance(x, np.ndarray) else x for x in found] == expected


def test_a_long_list_of_ids_is_not_limited_and_takes_no_python_objects():
    body = bytearray(json.dumps({"prompt": [300] * 2 * FEWEST_ELEMENTS}).encode())
    size = len(body)
    tracemalloc.start()
    (ids,) = parse_body(body, CompletionRequest, size).prompts()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert ids.tolist() == [300] * 2 * FEWEST_ELEMENTS and peak < 4 * size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"prompt": [1] * FEWEST_ELEMENTS + [None]}), "more than 131072"),
        (json.dumps({"prompt": "a", "user": [[]] * FEWEST_ELEMENTS}), "more than 131072"),
        ("[" * 9999, "not valid JSON"),
        ('{"prompt": [' + "1," * 30 + "]}", "not valid JSON"),
        ('{"prompt": [' + "01," * 30 + "1]}", "not valid JSON"),
        ('{"prompt": "a", "seed": ' + "9" * 9999 + "}", "not valid JSON"),
        (json.dumps({"prompt": "a", "x" * 999: 1}), r"^x{100}\.\.\. is not supported"),
        (json.dumps({"prompt": "a", "x" * 9999: 1}), "key at byte 16 is longer"),
        (json.dumps({"prompt": [[1] * 17] * 9999}), "more than 131072"),
        (json.dumps({"prompt": "a", "stop": [1] * 30}), r"^stop\[0\]"),
    ],
    ids=range(10),
)
def test_a_malformed_body_gets_a_short_message(text, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        parsed(text)
    assert caught.value.status == 400 and len(str(caught.value)) < 200


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [None] * MANY},
        {"prompt": [[None] * MANY]},
        {"prompt": "a", "stop": [None] * MANY},
        {"prompt": "a", "logit_bias": {f"x{n}": None for n in range(MANY)}},
        {"prompt": "a", **{f"x{n}": 1 for n in range(MANY)}},
        {"messages": [{}] * MANY},
        {"messages": [{"role": "user", "content": [{}] * MANY}]},
    ],
    ids=range(7),
)
def test_many_faults_make_few_errors(fields):
    with pytest.raises(ApiError) as caught:
        parsed(json.dumps(fields), CompletionRequest if "prompt" in fields else ChatRequest)
    assert caught.value.__context__.error_count() < 5
