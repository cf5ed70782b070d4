"""``--chat``: a line of input is a turn, or a command to take the last one again."""

import sys
from collections.abc import Iterator
from typing import Any

from ..runtime import shared_length
from . import parallel
from .conversation import Conversation
from .display import is_speaker, say

Message = dict[str, str]


def opening(tokenizer: Any, system: str | None) -> tuple[list[Message], int]:
    """The messages before the first turn, and the number of their tokens."""
    if not tokenizer.chat_template:
        raise ValueError("--chat needs a chat template, and this model's tokenizer has none")
    if not system:
        return [], 0
    messages = [{"role": "system", "content": system}]
    try:  # some templates put it into the first turn, so it ends where two of those differ
        texts = [_rendered(tokenizer, [*messages, _user(turn)]) for turn in "ab"]
    except Exception as error:
        raise ValueError(f"this model's chat template takes no --system: {error}") from error
    if system.strip() not in texts[0]:
        raise ValueError("this model's chat template leaves --system out")
    return messages, shared_length(
        *(tokenizer.encode(text, add_special_tokens=False) for text in texts)
    )


def chat(conversation: Conversation, messages: list[Message], text: str, prompt: str) -> None:
    """A file's ``text`` and the ``prompt`` are the first turn. An edit of it keeps the text."""
    before: list[int] | None = None  # the tokens before the last turn
    for is_typed, line in _lines(joined(text, prompt) or None):
        command, _, edited = line.partition(" ")
        if not is_typed or (line != "/retry" and command != "/edit"):
            before, turn, text = conversation.history, line, "" if is_typed else text
        elif before is None or (command == "/edit" and not edited.strip()):
            say("/retry and /edit TEXT take the last turn again, so there must be one")
            continue
        else:
            turn = joined(text, edited.strip()) if edited else messages[-2]["content"]
            messages = messages[:-2]
        messages = [*messages, _user(turn)]
        reply = conversation.reply(_extended(conversation, before, messages))
        messages.append({"role": "assistant", "content": reply})


def joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _user(turn: str) -> Message:
    return {"role": "user", "content": turn}


def _rendered(tokenizer: Any, messages: list[Message]) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def _extended(conversation: Conversation, history: list[int], messages: list[Message]) -> list[int]:
    """The tokens of the messages, beginning with ``history`` as the model wrote it."""
    text = _rendered(conversation.tokenizer, messages)
    past = conversation.tokenizer.decode(history, clean_up_tokenization_spaces=False)
    if not text.startswith(past):  # the template has rewritten an earlier turn
        history, past = [], ""
    return history + conversation.encode(text[len(past) :], special=False)


def _lines(first: str | None) -> Iterator[tuple[bool, str]]:
    if first is not None:
        yield False, first
    while True:
        if sys.stdin.isatty() and is_speaker():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := parallel.on_first_rank(sys.stdin.readline)):
            return
        if line.strip():
            yield True, line.strip()
