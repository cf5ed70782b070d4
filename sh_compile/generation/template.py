"""Renders chat templates as transformers does, and keeps their control tokens apart from text.

A *control token*, such as ``<|im_end|>``, gives a chat its structure, so no message may inject one.
A *probe* is a rendering with stand-in texts, which shows what a template does with each message.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .control_tokens import ROLES, ControlTokens
from .marking import MARKER, Marker, OwnText, compile_marked
from .messages import Message, normalize_messages

NO_CONTROL_TOKENS = ControlTokens({})
# Finds message 3's stand-in text `probe3x` in upper or lower case, but not in the repr of a list of
# parts, `[{'type': 'text', 'text': 'probe3x'}]`, which a template that wants a string would print.
PROBE = re.compile(r"(?<!'text': ')probe(\d+)x", re.IGNORECASE)

# Gives a message's text the form in which a template wants its content.
ContentForm = Callable[[str], Any]


def _as_string(text: str) -> str:
    return text


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class ChatTemplate:
    """A model's Jinja template. It comes with the model, and so runs in a sandbox."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], controls: ControlTokens
    ) -> None:
        """``special_tokens`` are the template's variables, such as ``bos_token``."""
        self.source = source
        self._special_tokens = special_tokens
        self._controls = controls

    def render(self, messages: Sequence[Message]) -> list[str]:
        """Return a chat up to where the assistant begins: text, a control token, text, and so on.

        The only control tokens that a message can give are those around an assistant's reasoning.
        """
        chat = normalize_messages(messages)
        now = datetime.now()
        form = self._content_form(chat, now)
        parts = self._run(chat, form, now, self._controls)
        if not self._spells_control_tokens(chat):
            # A template that counts a token's characters would be misled by its placeholder.
            if "".join(parts) != self._run(chat, form, now, NO_CONTROL_TOKENS)[0]:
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

    def _content_form(self, chat: Sequence[Message], now: datetime) -> ContentForm:
        """Find the form of content in which the template prints every message, or raise."""
        try:
            self._probe(chat, _as_string, now)
        except ValueError as error:
            try:
                self._probe(chat, _as_parts, now)
            except ValueError:
                raise error from error.__cause__
            return _as_parts
        return _as_string

    def _probe(self, chat: Sequence[Message], form: ContentForm, now: datetime) -> None:
        """Render a chat with a harmless text in each message, and check what has become of it."""
        probes = [
            {**message, "content": f"probe{number}x"} if message.get("content") else message
            for number, message in enumerate(chat)
        ]
        texts = self._run(probes, form, now, self._controls)[::2]
        printed = {number for text in texts for number in PROBE.findall(text)}
        for number, message in enumerate(chat):
            # Many templates print a reply's tool calls in place of its text.
            is_needed = message.get("content") and not message.get("tool_calls")
            if is_needed and str(number) not in printed:
                role = "an assistant" if message["role"] == "assistant" else f"a {message['role']}"
                raise ValueError(
                    f"this model's chat template leaves {role[:40]} message out (message {number})"
                )
        unmarked = [token for text in texts for token in self._controls.pattern.findall(text)]
        if unmarked and not self._controls.pattern.search(repr(probes)):
            raise ValueError(
                f"this model's chat template builds {unmarked[0]} from these messages in a way "
                "that cannot be told from their text"
            )

    def _spells_control_tokens(self, chat: Sequence[Message]) -> bool:
        """Whether some field of a message holds a control token's text, reasoning tokens aside."""
        marker = Marker(self._controls)
        for message in chat:
            fields = _marked(message, _as_string, marker, self._controls)
            texts = fields.pop("content", ""), repr(fields)
            if any(map(self._controls.pattern.search, texts)):
                return True
        return False

    def _run(
        self, chat: Sequence[Message], form: ContentForm, now: datetime, controls: ControlTokens
    ) -> list[str]:
        """Render a chat. The result has texts at even indices, and control tokens at odd ones."""
        marker = Marker(controls)
        variables: dict[str, Any] = {
            name: marker.mark(token) for name, token in self._special_tokens.items()
        }
        variables |= {
            MARKER: marker,
            "messages": [_marked(message, form, marker, controls) for message in chat],
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            "strftime_now": lambda pattern: now.strftime(pattern),
        }
        try:
            output = self._compiled.render(variables)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            reason = marker.unmark(str(error))[:500]
            raise ValueError(f"the chat template cannot take these messages: {reason}") from error
        return marker.split(output)


def _marked(
    message: Message, form: ContentForm, marker: Marker, controls: ControlTokens
) -> dict[str, Any]:
    """Return a message as the template gets it. A reply keeps one pair of reasoning tokens."""
    marked = dict(message)
    if message["role"] in ROLES:
        marked["role"] = OwnText.of(ROLES[ROLES.index(message["role"])])
    if "content" in message:
        text = message["content"]
        if message["role"] == "assistant":
            for token in controls.reasoning:
                text = text.replace(token, marker.placeholder(token), 1)
        marked["content"] = form(text)
    return marked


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
