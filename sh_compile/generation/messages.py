"""Checks chat messages as clients send them, and brings them to the form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

Message = Mapping[str, Any]

# Clients and templates have three names for a reply's reasoning. The first is the standard one.
REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


def normalize_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return checked copies of messages, with the content as one string and no field that is None.

    The arguments of a tool call become a dictionary, and a tool's result gets the tool's name.
    """
    chat = [_normalize(message, number) for number, message in enumerate(messages)]
    names: dict[str, str] = {}  # of the tools that have been called, by the call's id
    for message in chat:
        for call in message.get("tool_calls", ()):
            if "id" in call:
                names[call["id"]] = call["function"]["name"]
        call_id = message.get("tool_call_id")
        if message["role"] == "tool" and isinstance(call_id, str) and call_id in names:
            message.setdefault("name", names[call_id])
    return chat


def _normalize(message: Any, number: int) -> dict[str, Any]:
    given = message if isinstance(message, Mapping) else {}
    fields = {name: value for name, value in given.items() if value is not None}
    if not isinstance(fields.get("role"), str):
        raise ValueError(f"message {number} needs a 'role' that is a string")

    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise ValueError(f"message {number} needs 'tool_calls' that are a list")
    if calls:
        fields["tool_calls"] = [_normalize_call(call, number) for call in calls]

    content = fields.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        fields["content"] = "\n".join(part["text"] for part in content)
    elif content is None and fields["role"] == "assistant" and (calls or "content" in given):
        fields["content"] = ""
    elif not isinstance(content, str):
        raise ValueError(
            f"message {number} needs a 'content' that is a string, or a list of parts such as "
            "{'type': 'text', 'text': 'Hello'}"
        )

    reasoning = [fields[name] for name in REASONING_FIELDS if name in fields]
    if reasoning:
        fields["reasoning_content"] = reasoning[0]
        fields.setdefault("thinking", reasoning[0])
    return fields


def _normalize_call(call: Any, number: int) -> dict[str, Any]:
    """Return a call in OpenAI's shape. transformers also takes a function without its wrapper."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"message {number} needs a 'function' with a 'name' in each tool call")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = pydantic_core.from_json(arguments)
        except ValueError as error:
            raise ValueError(
                f"message {number} has a tool call whose 'arguments' are not valid JSON: {error}"
            ) from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"message {number} has a tool call whose 'arguments' are not an object")
    normal = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return normal if call.get("id") is None else {"id": str(call["id"]), **normal}


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part.get("type") == "text" and isinstance(part.get("text"), str)
