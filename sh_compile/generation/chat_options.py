"""What a request says beside its messages: tools, the form of the answer, and template variables.

The names and shapes are those of OpenAI's API, and for ``chat_template_kwargs`` that of vLLM's.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, cast

Json = Mapping[str, Any]
ToolChoice = Literal["none", "auto", "required"]

# The keywords of `ChatOptions.checked`.
CHAT_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "chat_template_kwargs",
    "reasoning_effort",
)
TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
MOST_TOOLS = 512
NO_PARAMETERS: Json = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ChatOptions:
    """The checked options of one request."""

    tools: tuple[Json, ...] = ()  # each is {"type": "function", "function": {"name": ..., ...}}
    tool_choice: ToolChoice = "none"
    chosen_tool: str | None = None  # the only one that may be called, if `tool_choice` names one
    parallel_tool_calls: bool = True
    schema: Json | None = None  # the JSON schema of the answer
    variables: Json = field(default_factory=dict)  # for the chat template

    @classmethod
    def checked(
        cls,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
        chat_template_kwargs: Any = None,
        reasoning_effort: str | None = None,
    ) -> Self:
        """Take the options as a user gives them. None means the default."""
        checked_tools = _check_tools(tools)
        names = [tool["function"]["name"] for tool in checked_tools]
        choice, chosen_tool = _check_tool_choice(tool_choice, names)
        variables: dict[str, Any] = {}
        if reasoning_effort is not None:  # templates know one of these two names
            variables["reasoning_effort"] = reasoning_effort
            variables["enable_thinking"] = reasoning_effort != "none"
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise ValueError("chat_template_kwargs must be a dictionary")
        return cls(
            tools=checked_tools,
            tool_choice=choice,
            chosen_tool=chosen_tool,
            parallel_tool_calls=parallel_tool_calls is not False and chosen_tool is None,
            schema=_check_response_format(response_format),
            variables={**variables, **(chat_template_kwargs or {})},
        )

    @property
    def callable_functions(self) -> list[Json]:
        """The ``function`` of each tool that the reply may call."""
        if self.tool_choice == "none":
            return []
        functions = [tool["function"] for tool in self.tools]
        return [function for function in functions if self.chosen_tool in (None, function["name"])]


NO_OPTIONS = ChatOptions()


def _check_tools(tools: Any) -> tuple[Json, ...]:
    """Return the tools with a description and parameters each, which many templates count on."""
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > MOST_TOOLS:
        raise ValueError(f"tools must be a list of at most {MOST_TOOLS} functions")
    checked: dict[str, Json] = {}
    for number, tool in enumerate(tools or ()):
        given = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(given, Mapping) or tool.get("type", "function") != "function":
            raise ValueError(
                f"tools[{number}] must be {{'type': 'function', 'function': {{'name': ...}}}}; "
                "no other type of tool is supported"
            )
        function = {key: value for key, value in given.items() if value is not None}
        name = function.get("name")
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise ValueError(f"tools[{number}].function.name must match {TOOL_NAME.pattern}")
        if name in checked:
            raise ValueError(f"tools[{number}]: two tools have the name {name}")
        if not isinstance(function.setdefault("description", ""), str):
            raise ValueError(f"tools[{number}].function.description must be a string")
        parameters = function["parameters"] = function.get("parameters") or NO_PARAMETERS
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise ValueError(f"tools[{number}].function.parameters must be an object's schema")
        checked[name] = {"type": "function", "function": function}
    return tuple(checked.values())


def _check_tool_choice(given: Any, names: Sequence[str]) -> tuple[ToolChoice, str | None]:
    if given is None or given == "auto":
        return ("auto" if names else "none"), None
    if given == "required" and not names:
        raise ValueError("tool_choice is 'required', but there are no tools")
    if given in ("none", "required"):
        return cast(ToolChoice, given), None
    function = given.get("function") if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping):
        raise ValueError(
            "tool_choice must be 'none', 'auto', 'required' or "
            "{'type': 'function', 'function': {'name': ...}}"
        )
    if function.get("name") not in names:
        raise ValueError("tool_choice names a function that is not among the tools")
    return "required", function["name"]


def _check_response_format(given: Any) -> Json | None:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if given is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        raise ValueError("response_format.type must be 'text', 'json_object' or 'json_schema'")
    described = given.get("json_schema")
    schema = described.get("schema") if isinstance(described, Mapping) else None
    if not isinstance(schema, Mapping):
        raise ValueError("response_format.json_schema.schema must be a JSON schema")
    return schema
