import numpy as np
import pytest

from sh_compile.integrations.tokenizing import TransformersTokenizer
from sh_compile.server import Intake
from sh_compile.server.requests import Chat, Completion
from .. import models, plain


def work(request, kept=(), config=None, pins=True, name="rotary"):
    theirs = models.byte_tokenizer()
    engine = models.transformed(name, 60).engine
    engine.bounds = engine.bounds._replace(vocab_size=len(theirs))  # nothing is run
    intake = Intake(engine, TransformersTokenizer(theirs), config or {}, 1000, pins)
    return intake.works(0, request, kept)[0]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_the_system_message_is_pinned_unless_that_is_off(role):
    chat = Chat(messages=[{"role": role, "content": "Hi."}, {"role": "user", "content": "Who?"}])
    assert work(chat).pin == len("<system>Hi.\n<user>")
    assert work(chat, pins=False).pin == work(Chat(messages=chat.messages[1:])).pin == 0


def test_defaults_are_the_models_and_otherwise_openais():
    plainly = work(Completion(prompt="a")).choices[0]
    assert (plainly.is_greedy, plainly.temperature, plainly.top_k) == (False, 1, 0)
    own = {"temperature": 0.6, "top_k": 20}
    asked = work(Completion(prompt="a", top_k=-1), config=own).choices[0]
    assert (asked.temperature, asked.top_k, asked.max_new_tokens) == (0.6, 0, 16)
    assert asked.seed != plainly.seed


def test_without_recall_a_reply_ends_at_the_position_limit():
    full = Completion(prompt="a" * (plain.POSITIONS - 2), max_tokens=50)
    assert work(full, name="nano").choices[0].max_new_tokens == 3
    with pytest.raises(ValueError, match="position limit"):
        work(Completion(prompt="a" * (plain.POSITIONS + 1)), name="nano")


def test_a_reply_keeps_the_models_spelling_but_a_strangers_text_changes_none():
    def in_letters(text):
        return np.array([token for letter in text for token in encode(letter)])

    encode = models.byte_tokenizer().encode
    turns = ["<end>?", "a<end>b", "Why?"]
    roles = "user", "assistant", "user"
    chat = Chat(messages=[{"role": r, "content": t} for r, t in zip(roles, turns, strict=True)])
    first = encode("<user><end>?\n<assistant>")
    own, sibling = (np.append(first, in_letters(reply)) for reply in ("a<end>b", "a<end>bcd"))
    stranger = in_letters("<user><end>")
    assert work(chat, [stranger, sibling]).prompt.tolist() == work(chat).prompt.tolist()
    assert work(chat, [stranger, sibling, own]).prompt[: len(own)].tolist() == own.tolist()
