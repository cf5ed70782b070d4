from unittest import mock

import pytest

from sh_compile.generation import Tokenizer
from sh_compile.server import InputProcessor
from sh_compile.server.protocol import ChatRequest, CompletionRequest
from .. import fake


def processed(body, pins=True, **model_settings):
    model = fake.model(**model_settings)
    return InputProcessor(model, 1000, pins).process(0, body)[0]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_the_system_message_is_pinned_unless_that_is_off(role):
    messages = [{"role": role, "content": "Hi."}, {"role": "user", "content": "Who?"}]
    assert processed(ChatRequest(messages=messages)).pin == len("<system>Hi.\n<user>")
    assert processed(ChatRequest(messages=messages), pins=False).pin == 0
    assert processed(ChatRequest(messages=messages[1:])).pin == 0


def test_a_long_system_message_is_pinned_as_far_as_leaves_recall_its_room():
    messages = [{"role": "system", "content": "a" * 99}, {"role": "user", "content": "Who?"}]
    reservable = 90 - fake.CHUNK - 12  # less a chunk and an eighth
    assert processed(ChatRequest(messages=messages), recall=True).pin == reservable - 3 * 12
    assert processed(ChatRequest(messages=messages), recall=False).pin == reservable


def test_defaults_are_the_models_and_otherwise_openais():
    plainly = processed(CompletionRequest(prompt="a")).choices[0]
    assert (plainly.is_greedy, plainly.temperature, plainly.top_k) == (False, 1, 0)
    own = {"temperature": 0.6, "top_k": 20}
    asked = processed(CompletionRequest(prompt="a", top_k=-1), generation_config=own).choices[0]
    assert (asked.temperature, asked.top_k, asked.max_new_tokens) == (0.6, 0, 16)
    assert asked.seed != plainly.seed


def test_without_recall_a_reply_ends_at_the_position_limit():
    full = CompletionRequest(prompt="a" * 510, max_tokens=50)
    assert processed(full, positions=512).choices[0].max_new_tokens == 3
    with pytest.raises(ValueError, match="position limit"):
        processed(CompletionRequest(prompt="a" * 513), positions=512)


def test_a_chat_that_is_far_too_long_is_refused_before_it_is_rendered():
    chat = ChatRequest(messages=[{"role": "user", "content": "🐕 word " * 10**4}])
    never = mock.patch.object(Tokenizer, "encode_chat", side_effect=AssertionError)
    with never, pytest.raises(ValueError, match="position limit"):
        processed(chat, positions=512)


def test_an_echo_that_would_fill_the_memory_is_refused():
    with pytest.raises(ValueError, match="echo would return"):
        processed(CompletionRequest(prompt="a" * 200, n=128, echo=True, logprobs=20))


@pytest.mark.parametrize(
    "fields", [{"prompt": ["a", ""]}, {"prompt": ["a"] * 129}, {"logit_bias": {257: 1}}]
)
def test_a_fault_is_found_before_any_text_is_tokenized(fields):
    with mock.patch.object(Tokenizer, "encode") as encode, pytest.raises(ValueError):
        processed(CompletionRequest(**{"prompt": "a"} | fields))
    assert not encode.called
