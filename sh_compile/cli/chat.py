"""``--chat``: a line of input is a turn, or a command to take the last one again."""

import sys
from collections.abc import Callable, Iterator

from ..generation import Message, Tokenizer, opening_length
from ..progress import is_speaker, say
from .conversation import Conversation


def opening(tokenizer: Tokenizer, system: str | None) -> tuple[list[Message], int]:
    """The messages before the first turn, and the number of their tokens."""
    if tokenizer.template is None:
        raise ValueError("--chat needs a chat template, and this model's tokenizer has none")
    if not system:
        return [], 0
    messages: list[Message] = [{"role": "system", "content": system}]
    return messages, opening_length(messages, tokenizer)


def chat(
    conversation: Conversation,
    messages: list[Message],
    text: str,
    prompt: str,
    read_line: Callable[[], str],
) -> None:
    """A file's ``text`` and the ``prompt`` are the first turn. An edit of it keeps the text."""
    tokenizer = conversation.tokenizer
    check = conversation.engine.check_length
    before: list[int] | None = None  # the tokens before the last turn
    for is_typed, line in _lines(joined(text, prompt) or None, read_line):
        command, _, edited = line.partition(" ")
        if not is_typed or (line != "/retry" and command != "/edit"):
            before = conversation.history
            turn = line
            text = "" if is_typed else text
        elif before is None or (command == "/edit" and not edited.strip()):
            say("/retry and /edit TEXT take the last turn again, so there must be one")
            continue
        else:
            turn = joined(text, edited.strip()) if edited else messages[-2]["content"]
            messages = messages[:-2]
        messages = [*messages, _user(turn)]
        reply = conversation.reply(
            tokenizer.extend(before, tokenizer.render(messages), False, check)
        )
        messages.append({"role": "assistant", "content": reply})


def joined(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _user(turn: str) -> Message:
    return {"role": "user", "content": turn}


def _lines(first: str | None, read_line: Callable[[], str]) -> Iterator[tuple[bool, str]]:
    if first is not None:
        yield False, first
    while True:
        if sys.stdin.isatty() and is_speaker():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := read_line()):
            return
        if line.strip():
            yield True, line.strip()
