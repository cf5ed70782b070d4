"""Renders chat templates as transformers does, and keeps their control tokens apart from text.

A *control token*, such as ``<|im_end|>``, gives a chat its structure, so no message may inject one.
A *probe* is a rendering with stand-in texts, which shows what a template does with each message.
"""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .chat_options import NO_OPTIONS, ChatOptions
from .control_tokens import ROLES, ControlTokens
from .marking import MARKER, Marker, OwnText, compile_marked
from .messages import Message, normalize_messages

NO_CONTROL_TOKENS = ControlTokens({})
# Finds the stand-in text `probe3x` in upper or lower case. It does not in Python's repr of a list
# of parts or of a call's arguments, as a template prints them that wants a string in their place.
PROBE = re.compile(r"(?<!'text': ')(?<!'probe': ')probe(\d+)x", re.IGNORECASE)
TOOLS_INTRODUCTION = "You may call these functions, whose parameters are given as JSON schemas:"
# The variables and functions that we give a template. A request cannot replace them.
OWN_VARIABLES = frozenset(
    [MARKER, "messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"]
)


class _Form(NamedTuple):
    """How a template wants its messages. For each field, most want False."""

    has_parts: bool  # the content is a list of parts, and not a string
    has_null_content: bool  # beside tool calls, no content is None, and not an empty string
    has_json_arguments: bool  # a call's arguments are JSON text, and not a dictionary


class _Input(NamedTuple):
    """All that one rendering depends on, apart from the form."""

    chat: Sequence[Message]
    options: ChatOptions
    add_generation_prompt: bool
    now: datetime


class ChatTemplate:
    """A model's Jinja template. It comes with the model, and so runs in a sandbox."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], controls: ControlTokens
    ) -> None:
        """``special_tokens`` are the template's variables, such as ``bos_token``."""
        self.source = source
        self.controls = controls
        self._special_tokens = special_tokens

    def render(
        self,
        messages: Sequence[Message],
        options: ChatOptions = NO_OPTIONS,
        *,
        add_generation_prompt: bool = True,
    ) -> list[str]:
        """Return a chat up to where the assistant begins: text, a control token, text, and so on.

        The only control tokens that a message can give are those around an assistant's reasoning.
        Tools' definitions and the template's variables give none.
        """
        for name in options.variables:
            if name in OWN_VARIABLES or name in self._special_tokens:
                raise ValueError(f"chat_template_kwargs cannot set {name}")
        given = _Input(normalize_messages(messages), options, add_generation_prompt, datetime.now())
        if options.tools and self._prints_calls_but_no_tools:
            given = _with_tools_in_system_message(given)
        form = self._form(given)
        parts = self._run(given, form, self.controls)
        if not self._spells_control_tokens(given):
            # A template that counts a token's characters would be misled by its placeholder.
            if "".join(parts) != self._run(given, form, NO_CONTROL_TOKENS)[0]:
                raise ValueError("this model's chat template takes a control token apart")
        return parts

    @functools.cached_property
    def _compiled(self) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _raise_exception
        return compile_marked(sandbox, self.source)

    @functools.cached_property
    def _prints_calls_but_no_tools(self) -> bool:
        """Whether the model calls tools, but its users must describe them, as with DeepSeek's."""

        def prints(chat: list[Message], options: ChatOptions) -> bool:
            try:
                self._form(_Input(normalize_messages(chat), options, False, datetime.now()))
            except ValueError:
                return False
            return True

        question = {"role": "user", "content": "Why?"}
        reply = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "name": "tool"}]}
        with_tool = ChatOptions.checked(tools=[{"function": {"name": "tool"}}])
        return prints([question, reply], NO_OPTIONS) and not prints([question], with_tool)

    def _form(self, given: _Input) -> _Form:
        """Find the form in which the template prints every message, call and tool, or raise."""
        has_calls = any("tool_calls" in message for message in given.chat)
        for_calls = [False, True] if has_calls else [False]
        errors = []
        for form in itertools.starmap(
            _Form, itertools.product([False, True], for_calls, for_calls)
        ):
            try:
                self._probe(given, form)
            except ValueError as error:
                errors.append(error)
            else:
                return form
        raise errors[0]

    def _probe(self, given: _Input, form: _Form) -> None:
        """Render a chat with harmless stand-in texts, and check what has become of each."""
        stand_ins = _StandIns()
        probes = stand_ins.replace_in(given)
        texts = self._run(probes, form, self.controls)[::2]
        printed = {number for text in texts for number in PROBE.findall(text)}
        for number, what in enumerate(stand_ins.needed):
            if what is not None and str(number) not in printed:
                raise ValueError(f"this model's chat template leaves {what}")
        unmarked = [token for text in texts for token in self.controls.pattern.findall(text)]
        if unmarked and not self._spells_control_tokens(probes):
            raise ValueError(
                f"this model's chat template builds {unmarked[0]} from these messages in a way "
                "that cannot be told from their text"
            )

    def _spells_control_tokens(self, given: _Input) -> bool:
        """Whether any text of a request holds that of a control token, reasoning tokens aside."""
        marker = Marker(self.controls)
        form = _Form(has_parts=False, has_null_content=False, has_json_arguments=False)
        chat = [_marked(message, form, marker, self.controls) for message in given.chat]
        texts = _texts_in([chat, given.options.tools, given.options.variables])
        return any(map(self.controls.pattern.search, texts))

    def _run(self, given: _Input, form: _Form, controls: ControlTokens) -> list[str]:
        """Render a chat. The result has texts at even indices, and control tokens at odd ones."""
        marker = Marker(controls)
        variables: dict[str, Any] = {"documents": None, **given.options.variables}
        variables |= {name: marker.mark(token) for name, token in self._special_tokens.items()}
        variables |= {
            MARKER: marker,
            "messages": [_marked(message, form, marker, controls) for message in given.chat],
            "add_generation_prompt": given.add_generation_prompt,
            "tools": list(given.options.tools) or None,
            "strftime_now": lambda pattern: given.now.strftime(pattern),
        }
        try:
            output = self._compiled.render(variables)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            reason = marker.unmark(str(error))[:500]
            raise ValueError(f"the chat template cannot take these messages: {reason}") from error
        return marker.split(output)


class _StandIns:
    """Replaces the texts of a chat by numbered stand-ins."""

    def __init__(self) -> None:
        # For each stand-in, the end of the error's message if it is not printed; None if no error.
        self.needed: list[str | None] = []

    def replace_in(self, given: _Input) -> _Input:
        tools = tuple(map(self._tool, given.options.tools))
        chat = [self._message(message, number) for number, message in enumerate(given.chat)]
        return given._replace(chat=chat, options=dataclasses.replace(given.options, tools=tools))

    def _new(self, if_missing: str | None) -> str:
        self.needed.append(if_missing)
        return f"probe{len(self.needed) - 1}x"

    def _tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        name = self._new("the tools' definitions out, so this model cannot be given tools")
        return {**tool, "function": {**tool["function"], "name": name}}

    def _message(self, message: Message, number: int) -> Message:
        probe = dict(message)
        if message["content"]:
            role = "an assistant" if message["role"] == "assistant" else f"a {message['role']}"
            missing = f"{role[:40]} message out (message {number})"
            # Many templates print a reply's tool calls in place of its text.
            probe["content"] = self._new(None if "tool_calls" in message else missing)
        if "tool_calls" in message:
            probe["tool_calls"] = [self._call(call, number) for call in message["tool_calls"]]
        return probe

    def _call(self, call: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        missing = f"a tool call out (message {number})"
        function = {"name": self._new(missing), "arguments": {"probe": self._new(missing)}}
        return {**call, "function": function}


def _with_tools_in_system_message(given: _Input) -> _Input:
    text = "\n".join([TOOLS_INTRODUCTION, *(_to_json(x["function"]) for x in given.options.tools)])
    first, *others = given.chat
    chat = [{"role": "system", "content": text}, first, *others]
    if first["role"] == "system":
        chat = [{**first, "content": f"{first['content']}\n\n{text}"}, *others]
    return given._replace(chat=chat, options=dataclasses.replace(given.options, tools=()))


def _marked(
    message: Message, form: _Form, marker: Marker, controls: ControlTokens
) -> dict[str, Any]:
    """Return a message as the template gets it. A reply keeps one pair of reasoning tokens."""
    marked = dict(message)
    if message["role"] in ROLES:
        marked["role"] = OwnText.of(ROLES[ROLES.index(message["role"])])
    text = message["content"]
    if message["role"] == "assistant":
        for token in controls.reasoning:
            text = text.replace(token, marker.placeholder(token), 1)
    marked["content"] = [{"type": "text", "text": text}] if form.has_parts else text
    if "tool_calls" in message and form.has_null_content and not text:
        marked["content"] = None
    if "tool_calls" in message and form.has_json_arguments:
        marked["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
    return marked


def _with_json_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": _to_json(function["arguments"])}}


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every string in nested lists and dictionaries, keys included."""
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    else:
        yield str(value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The ``tojson`` filter of transformers. Jinja's own would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _Generation(Extension):
    """``{% generation %}`` marks the assistant's words for training, and writes nothing itself."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
