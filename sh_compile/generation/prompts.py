"""Prompts as users give them: a text, token ids or chat messages, or a batch of those."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .. import runtime
from ..runtime import Engine, shared_length
from .messages import Message
from .tokenizer import LengthCheck, Tokenizer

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


def is_chat(prompt: Any) -> bool:
    """Whether a prompt is a list of messages."""
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def to_ids(
    prompt: Any,
    tokenizer: Tokenizer | None,
    engine: Engine,
    cached: runtime.Sequence | None = None,
    *,
    check: LengthCheck | None = None,
) -> np.ndarray:
    """Check a prompt in any of its forms, and return its token ids.

    Args:
        cached: A sequence in a cache. If the prompt is a text or a chat that goes on from it, the
            result begins with the cached ids, even where the tokenizer would have cut the text
            differently. The cache can then be reused.
        check: Raises if a number of tokens is too many; by default ``engine.check_length``. It is
            also called while a long text is tokenized, to refuse the text early.
    """
    check = check or engine.check_length
    if isinstance(prompt, str) or is_chat(prompt):
        if not prompt:
            raise ValueError("the prompt is empty")
        if tokenizer is None:
            raise ValueError("this folder has no tokenizer.json: give the prompt as token ids")
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt, check=check)
        else:
            prompt = tokenizer.encode_chat(prompt, check=check)
        if not prompt:
            raise ValueError(f"{FORMS}, and gives at least one token")
        # `missing` counts cached tokens whose ids are unknown, as in a cache saved without them.
        if cached is not None and not cached.ids.missing:
            prompt = tokenizer.retokenize(prompt, cached.ids.array.tolist())
    ids = _as_array(prompt)
    engine.bounds.check_ids(ids)
    check(len(ids))
    return ids.astype(np.int64)


def system_prefix_length(system: Sequence[Message], tokenizer: Tokenizer) -> int:
    """Return the number of tokens that system messages take at the start of a chat."""
    # Some templates put the system messages inside the first user turn, so they cannot be rendered
    # alone. Two chats that differ only in the user's text agree up to where that text begins.
    try:
        chats = [
            tokenizer.encode_chat([*system, {"role": "user", "content": user_text}])
            for user_text in ("a", "b")
        ]
    except ValueError as error:
        raise ValueError(f"this model's chat template takes no system message: {error}") from error
    return shared_length(*chats)


def _as_array(ids: Any) -> np.ndarray:
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.size and ids.dtype.kind in "iu":
        return ids
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple):
        raise ValueError(f"{FORMS}, not a {type(ids).__name__}")
    if not ids:
        raise ValueError("the prompt is empty")
    for token in ids:
        if not isinstance(token, Integral) or isinstance(token, bool):
            raise ValueError(f"{FORMS}, but this one holds a {type(token).__name__}")
    return np.array(ids)
