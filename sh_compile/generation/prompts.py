"""Prompts as users give them: a text, token ids or chat messages, or a batch of those."""

import itertools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import runtime
from ..runtime import Engine, shared_length
from . import pieces
from .chat_options import NO_OPTIONS, ChatOptions
from .messages import Message, normalize_messages
from .tokenizer import LengthCheck, Tokenizer

Prompt = str | Sequence[int] | np.ndarray | Sequence[Message]
SYSTEM_ROLES = "system", "developer"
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
    options: ChatOptions = NO_OPTIONS,
) -> np.ndarray:
    """Check a prompt in any of its forms, and return its token ids.

    Args:
        cached: A sequence in a cache. If the prompt is a text or a chat that goes on from it, the
            result begins with the cached ids, even where the tokenizer would have cut the text
            differently. The cache can then be reused.
        check: Raises if a number of tokens is too many; by default the engine's own check. It is
            also called while a long text is tokenized, to refuse the text early.
        options: What a chat's template gets beside the messages.
    """
    check = check or engine.limits.check_length
    if (options.tools or options.variables) and not is_chat(prompt):
        raise ValueError("tools and a chat template's variables need a list of messages")
    if isinstance(prompt, str) or is_chat(prompt):
        if not prompt:
            raise ValueError("the prompt is empty")
        if tokenizer is None:
            raise ValueError("this folder has no tokenizer.json: give the prompt as token ids")
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt, check=check)
        else:
            if engine.recaller is None and engine.bounds.longest is not None:
                _check_contents(prompt, tokenizer, check)
            prompt = tokenizer.encode_chat(prompt, check, options)
        if not prompt:
            raise ValueError(f"{FORMS}, and gives at least one token")
        # `missing` counts cached tokens whose ids are unknown, as in a cache saved without them.
        if cached is not None and not cached.ids.missing:
            prompt = tokenizer.retokenize(prompt, cached.ids.array.tolist())
    ids = _as_array(prompt)
    engine.bounds.check_ids(ids)
    check(len(ids))
    return ids.astype(np.int64)


def system_prefix_length(
    messages: Sequence[Message],
    ids: ArrayLike,
    tokenizer: Tokenizer,
    options: ChatOptions = NO_OPTIONS,
) -> int:
    """Return how many first ``ids`` of a chat hold its system messages and tools' definitions."""
    system = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    if not system and not options.tools:
        return 0
    # Some templates put the system messages inside the first user turn, so they cannot be rendered
    # alone. Two chats that differ only in the user's text agree up to where that text begins.
    one, other = (
        tokenizer.encode_chat([*system, {"role": "user", "content": text}], options=options)
        for text in ("a", "b")
    )
    return min(shared_length(one, other), shared_length(one, ids))


def fitting_pin(wanted: int, engine: Engine) -> int:
    """Return how many of so many first tokens to pin. With recall, the others can come back."""
    if not engine.runner.holds_slots or not engine.budgets:
        return 0
    if engine.recaller is not None:
        return min(wanted, engine.recaller.most_pinned)
    return min(wanted, engine.unsharded.most_pinned)


def _check_contents(messages: Sequence[Message], tokenizer: Tokenizer, check: LengthCheck) -> None:
    """Refuse a chat that is far too long before it is rendered, which copies it several times.

    A template may trim a text, or cut a reply's reasoning, so only half of the tokens are counted.
    """
    texts = [m["content"] for m in normalize_messages(messages) if m["role"] != "assistant"]
    if sum(map(len, texts)) <= pieces.PIECE:
        return
    count = 0
    for text in texts:
        for start in range(0, len(text), pieces.PIECE):
            count += len(tokenizer.encode(text[start : start + pieces.PIECE].strip(), False))
            check(count // 2)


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
