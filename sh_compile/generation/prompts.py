"""Prompts as users give them: a text, token ids or chat messages, or a batch of those."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .. import runtime
from ..runtime import Engine, shared_length
from .template import Message
from .tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray | Sequence[Message]
FORMS = "a prompt is a text, a list of token ids or a list of messages"


def as_batch(given: Any) -> tuple[list[Prompt], bool]:
    """Return a list of prompts, and whether the user gave them as a batch."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str) or not isinstance(given, Sequence) or not given:
        return [given], False
    if isinstance(given[0], Integral | Mapping):
        return [given], False
    return list(given), True


def to_ids(
    prompt: Any,
    tokenizer: Tokenizer | None,
    engine: Engine,
    cached: runtime.Sequence | None = None,
) -> np.ndarray:
    """Check a prompt in any of its forms, and return its token ids.

    If the prompt is a text or a chat that goes on from the ``cached`` sequence, the ids begin with
    that sequence's, even where the tokenizer would have cut its text differently.
    """
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list | tuple):
        raise ValueError(f"{FORMS}, not a {type(prompt).__name__}")
    if not prompt:
        raise ValueError("the prompt is empty")
    if isinstance(prompt, str) or isinstance(prompt[0], Mapping):
        if tokenizer is None:
            raise ValueError("this folder has no tokenizer.json: give the prompt as token ids")
        is_text = isinstance(prompt, str)
        text = prompt if isinstance(prompt, str) else tokenizer.render(_checked(prompt))
        prompt = tokenizer.encode(text, special=is_text, check=engine.check_length)
        if cached is not None and not cached.ids.missing:
            prompt = tokenizer.retokenize(prompt, cached.ids.array.tolist())
    if not prompt or not all(isinstance(token, Integral) for token in prompt):
        raise ValueError(f"{FORMS}, and gives at least one token")
    ids = np.array(prompt)
    engine.bounds.check_ids(ids)
    engine.check_length(len(ids))
    return ids.astype(np.int64)


def opening_length(system: Sequence[Message], tokenizer: Tokenizer) -> int:
    """The tokens that system messages take at the start of a chat."""
    try:  # some templates put them into the first turn, so they end where two of those differ
        texts = [tokenizer.render([*system, {"role": "user", "content": turn}]) for turn in "ab"]
    except Exception as error:
        raise ValueError(f"this model's chat template takes no system message: {error}") from error
    if not all(message["content"].strip() in texts[0] for message in system):
        raise ValueError("this model's chat template leaves a system message out")
    return shared_length(*(tokenizer.encode(text, special=False) for text in texts))


def _checked(messages: Sequence[Any]) -> Sequence[Message]:
    """A template would write nothing for a field that is missing, or a list's repr."""
    for number, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(name), str) for name in ("role", "content")):
            raise ValueError(f"message {number} needs a 'role' and a 'content' that are strings")
    return messages
