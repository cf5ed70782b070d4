from unittest import mock

import numpy as np
import pytest

from sh_compile.generation import CachePool, Tokenizer
from sh_compile.server import InputProcessor
from sh_compile.server.protocol import ChatRequest, CompletionRequest
from .. import fake


def processed(body, pins=True, **model_settings):
    model = fake.model(**model_settings)
    pool = mock.Mock(CachePool, cached_texts=lambda salt: [])
    return InputProcessor(model, pool, 1000, pins).process(0, body)[0]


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
    with pytest.raises(ValueError, match="--no-pin"):
        processed(ChatRequest(messages=messages), recall=False)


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


def test_a_reply_keeps_the_models_tokens_but_a_strangers_text_changes_none():
    def in_letters(text):
        return np.array([token for letter in text for token in tokenizer.encode(letter)])

    def prompt(*cached):
        pool = mock.Mock(CachePool, cached_texts=lambda salt: cached)
        return InputProcessor(model, pool, 1000, True).process(0, chat)[0].prompt.tolist()

    model = fake.model()
    model.tokenizer.core.add_tokens(["the"])  # a word that can be spelled in two ways
    model.engine.bounds = model.engine.bounds._replace(vocab_size=fake.VOCAB + 1)
    tokenizer = model.tokenizer
    turns = {"user": "the?", "assistant": "a the b"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    chat = ChatRequest(messages=[*messages, {"role": "user", "content": "Why?"}])
    first = tokenizer.encode("<user>the?\n<assistant>")
    own, sibling = (np.append(first, in_letters(reply)) for reply in ("a the b", "a the bcd"))
    stranger = in_letters("<user>the")
    assert prompt(stranger, sibling) == prompt()
    assert prompt(stranger, sibling, own)[: len(own)] == own.tolist() != prompt()[: len(own)]


@pytest.mark.parametrize(
    "fields", [{"prompt": ["a", ""]}, {"prompt": ["a"] * 129}, {"logit_bias": {257: 1}}]
)
def test_a_fault_is_found_before_any_text_is_tokenized(fields):
    with mock.patch.object(Tokenizer, "encode") as encode, pytest.raises(ValueError):
        processed(CompletionRequest(**{"prompt": "a"} | fields))
    assert not encode.called
