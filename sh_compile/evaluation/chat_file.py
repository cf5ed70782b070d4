"""Reading a user's own chats from JSON or JSON Lines, in the shapes that common tools save.

    {"messages": [{"role": "user", "content": "Hello"}]}      OpenAI's requests and training files
    [{"role": "user", "content": "Hello"}]                    a bare list of messages
    {"conversations": [{"from": "human", "value": "Hello"}]}  ShareGPT

A file holds any number of these, one after the other or in one list. A file of single messages,
one a line, is one chat.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..generation import ChatOptions, Message
from ..generation.messages import normalize_messages
from ..generation.prompts import SYSTEM_ROLES

MESSAGES_FIELDS = "messages", "conversations", "conversation"  # under which a chat has its messages
CHATS_FIELDS = "chats", "conversations", "data"  # under which one object has all the chats
# The fields of a request that go into its prompt. The others, such as `temperature`, are ignored.
PROMPT_FIELDS = "tools", "chat_template_kwargs", "reasoning_effort"
ROLE_SYNONYMS = {"human": "user", **dict.fromkeys(("gpt", "ai", "bot", "model"), "assistant")}
EXAMPLE = '{"messages": [{"role": "user", "content": "Hello"}]}'

# Files that were joined with `cat` have a byte order mark in their middle.
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Chat:
    """One chat, up to where the assistant is to reply."""

    number: int  # among the file's chats, from 1
    line: int  # of the file, on which the chat begins
    messages: list[Message]
    options: ChatOptions  # what its template gets beside the messages, such as tools


class _Value(NamedTuple):
    """A JSON value, and where in the text it begins."""

    content: Any
    offset: int
    line: int


def parse_chats(text: str, name: str) -> list[Chat]:
    """Return the chats in a file's text, whose lines end in ``\\n``. ``name`` is for errors."""
    values = list(_top_level_values(text, name))
    if values and all(_is_message(value.content) for value in values):
        _check_each_line(values, name)
        values = [values[0]._replace(content=[value.content for value in values])]
    found = [chat for value in values for chat in _chats_in(value, text)]
    if not found:
        raise ValueError(f"{name} has no chats. A chat looks like {EXAMPLE}")
    chats = []
    for number, (content, _, line) in enumerate(found, 1):
        try:
            messages, options = _as_prompt(content)
        except ValueError as error:
            raise ValueError(f"{name}, line {line}, chat {number}: {error}") from None
        chats.append(Chat(number, line, messages, options))
    return chats


def _top_level_values(text: str, name: str) -> Iterator[_Value]:
    """Yield the JSON values that follow each other in a text, each on any number of lines."""
    offset = _skip(_BETWEEN_VALUES, text, 0)
    line = 1 + text.count("\n", 0, offset)
    while offset < len(text):
        try:
            content, end = _DECODER.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            # A line that is cut short shows only in the next, so the value's start is named too.
            start = "" if error.lineno == line else f", in the value that begins on line {line}"
            raise ValueError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON{start}: "
                f"{error.msg.removesuffix(' at')}"
            ) from None
        except (ValueError, RecursionError):
            raise ValueError(
                f"{name}, line {line}: the JSON is nested too deeply, or has too long a number"
            ) from None
        yield _Value(content, offset, line)
        following = _skip(_BETWEEN_VALUES, text, end)
        line += text.count("\n", offset, following)
        offset = following


def _check_each_line(messages: list[_Value], name: str) -> None:
    """In a file of single messages, name the line of a faulty one, and not that of the chat."""
    for content, _, line in messages:
        try:
            normalize_messages([_with_standard_names(content)])
        except ValueError as error:
            reason = str(error).replace("message 0", "the message", 1)
            raise ValueError(f"{name}, line {line}: {reason}") from None


def _chats_in(value: _Value, text: str) -> Iterator[_Value]:
    """Yield a top-level value if it is a chat, or else the chats that it lists."""
    content = value.content
    if _is_list_of_chats(content):
        yield from _items(value, text)
        return
    for field in CHATS_FIELDS if isinstance(content, dict) else ():
        if "messages" not in content and _is_list_of_chats(content.get(field)):
            yield from _items(_field(value, field, text), text)
            return
    yield value


def _is_list_of_chats(content: Any) -> bool:
    """Tell a list of chats from a list of messages, by whether any item is a message."""
    return isinstance(content, list) and not any(map(_is_message, content))


def _is_message(content: Any) -> bool:
    if not isinstance(content, dict) or content.keys() & MESSAGES_FIELDS:
        return False
    return "role" in content or "content" in content or content.keys() >= {"from", "value"}


def _items(array: _Value, text: str) -> Iterator[_Value]:
    """Yield the items of an array that has been decoded once, each with its own line."""
    previous = array
    end = array.offset + len("[")
    for _ in array.content:
        offset = _skip(_BETWEEN_ITEMS, text, end)
        content, end = _DECODER.raw_decode(text, offset)
        previous = _Value(content, offset, _line_at(offset, previous, text))
        yield previous


def _field(owner: _Value, field: str, text: str) -> _Value:
    """Find a field in the text of an object that has been decoded once."""
    end = owner.offset + len("{")
    while True:
        key, end = _DECODER.raw_decode(text, _skip(_BETWEEN_ITEMS, text, end))
        offset = _skip(_BETWEEN_ITEMS, text, text.index(":", end) + 1)
        content, end = _DECODER.raw_decode(text, offset)
        if key == field and isinstance(content, list):
            return _Value(content, offset, _line_at(offset, owner, text))


def _line_at(offset: int, earlier: _Value, text: str) -> int:
    return earlier.line + text.count("\n", earlier.offset, offset)


def _skip(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return offset if match is None else match.end()


def _as_prompt(chat: Any) -> tuple[list[Message], ChatOptions]:
    """Return a chat's checked messages, without the assistant's last reply, and its options."""
    if isinstance(chat, dict) and isinstance(chat.get("body"), dict):  # OpenAI's batch files
        chat = chat["body"]
    fields = chat if isinstance(chat, dict) else {"messages": chat}
    given = next((fields[name] for name in MESSAGES_FIELDS if name in fields), None)
    if not isinstance(given, list):
        raise ValueError(f"it has no list of messages. A chat looks like {EXAMPLE}")
    messages: list[Message] = [*normalize_messages(list(map(_with_standard_names, given)))]
    if fields.get("system"):  # Anthropic's requests and ShareGPT keep it beside the messages
        try:
            messages[:0] = normalize_messages([{"role": "system", "content": fields["system"]}])
        except ValueError:
            raise ValueError("its 'system' must be a string, or a list of text parts") from None
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if all(message["role"] in SYSTEM_ROLES for message in messages):
        raise ValueError("it has no message for the assistant to reply to")
    prompt_fields = {name: fields.get(name) for name in PROMPT_FIELDS}
    try:
        json.dumps([messages, prompt_fields], ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"it has {half}, which is only one half of a character") from None
    return messages, ChatOptions.checked(**prompt_fields)


def _with_standard_names(message: Any) -> Any:
    """Return a message with OpenAI's names for its fields and its role. Others pass unchanged."""
    if not isinstance(message, dict):
        return message
    if "role" not in message and message.keys() >= {"from", "value"}:
        message = {"role": message["from"], "content": message["value"]}
    if not isinstance(message.get("role"), str):
        return message
    role = message["role"].lower()
    return message | {"role": ROLE_SYNONYMS.get(role, role)}
