"""Checks chat messages as clients send them, and brings them to the form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]

# Clients and templates have three names for a reply's reasoning. The first is the standard one.
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


def normalize_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return checked copies of messages, with the content as one string and no field that is None.

    Only a message with tool calls may end up without content.
    """
    return [_normalize(message, number) for number, message in enumerate(messages)]


def _normalize(message: Any, number: int) -> dict[str, Any]:
    given = message if isinstance(message, Mapping) else {}
    fields = {name: value for name, value in given.items() if value is not None}
    if not isinstance(fields.get("role"), str):
        raise ValueError(f"message {number} needs a 'role' that is a string")

    content = fields.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        fields["content"] = "\n".join(part["text"] for part in content)
    elif content is None and fields["role"] == "assistant" and "content" in given:
        if not fields.get("tool_calls"):
            fields["content"] = ""
    elif not isinstance(content, str) and not (content is None and fields.get("tool_calls")):
        raise ValueError(
            f"message {number} needs a 'content' that is a string, or a list of parts such as "
            "{'type': 'text', 'text': 'Hello'}"
        )

    reasoning = [fields[name] for name in REASONING_FIELDS if name in fields]
    if reasoning:
        fields["reasoning_content"] = reasoning[0]
        fields.setdefault("thinking", reasoning[0])
    return fields


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)
