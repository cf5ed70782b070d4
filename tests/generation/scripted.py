"""The fake model with a tokenizer of any kind, and a reply that the test dictates."""

import dataclasses
import itertools
from unittest import mock

import sh_compile
from sh_compile.generation import Tokenizer
from .. import fake
from . import vocabularies

VOCAB = 1024
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
SPECIAL = "<|im_start|>", "<|im_end|>", "</s>"
PLAIN = "<think>", "</think>", "<|user|>", "<table>"  # added tokens that are not special


def tokenizer(kind, template=CHATML):
    return Tokenizer(vocabularies.build(kind, SPECIAL, PLAIN), template, {"eos_token": "</s>"})


class _Dictation:
    """A logits processor that forces some tokens, over and over."""

    def __init__(self, tokens):
        self.tokens = itertools.cycle(tokens)

    def process(self, scores):
        scores[next(self.tokens)] += 1e9  # a token that a grammar has barred stays so

    def accept(self, token):
        pass


def model(monkeypatch, tokenizer, reply, budget=90, **generation_config):
    """Return a model that answers every prompt with the ids of ``reply``.

    That may also be a function from the prompt's text to the reply's.
    """

    def dictation(params, prompt):
        if not callable(reply):
            return _Dictation(reply), params
        text = reply(tokenizer.decode(prompt.tolist(), special=True))
        return _Dictation(tokenizer.encode(text, special=False)), params

    monkeypatch.setattr(fake, "VOCAB", VOCAB)
    return dataclasses.replace(
        fake.model(budget=budget),
        tokenizer=tokenizer,
        generation_config=generation_config,
        extra_processor=dictation,
    )


def session(model):
    with mock.patch("sh_compile.session.open_model", return_value=model):
        return sh_compile.Session("fake")
