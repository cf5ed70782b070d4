"""How a model writes its replies, and what one request expects of them.

    reasoning_open ... reasoning_close   content_open ... content_close   calls

Every string here is a literal (see ``literals.py``), and is empty if a model has no such thing.
"""

import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .literals import MARK, Marks, common_start, first_marker

ID_LENGTH = 9  # Mistral's templates take no other ids than nine letters and digits


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object

    def as_json(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


class JsonArguments(NamedTuple):
    """A call is ``NAME open {"key": "value"} close``."""

    open: str
    close: str


class ValueSyntax(NamedTuple):
    """An argument is ``KEY open VALUE``, then ``next KEY ...`` or the call's ``close``."""

    open: str
    next: str
    close: str

    @property
    def end(self) -> str:
        """What first shows that a string has ended, as ``</parameter>`` or a quotation mark."""
        words = first_marker(common_start(self.next, self.close)).split()
        return words[0] if words else ""


class KeyedArguments(NamedTuple):
    """A call is ``NAME open KEY ...``, or without arguments ``NAME empty``."""

    open: str
    empty: str
    value: ValueSyntax  # for a value that is written as in JSON or Python
    string: ValueSyntax | None  # for a string that is written as it is, without escapes
    quote: str  # around strings inside lists and objects, if it is not that of JSON or Python

    @property
    def shows_types(self) -> bool:
        """Whether the syntax tells the string ``7`` from the number. If not, the schema must."""
        return self.string is None or self.string.open != self.value.open


class CallSyntax(NamedTuple):
    """The calls of a reply are ``open CALL separator CALL ... close``."""

    open: str
    arguments: JsonArguments | KeyedArguments
    separator: str | None  # None if the model makes one call at a time
    close: str  # it goes on to the end of the turn

    @property
    def trigger(self) -> str:
        """The text by which the beginning of calls is noticed."""
        return first_marker(self.open)

    def may_end_in(self, piece: str) -> bool:
        """Whether a piece of a reply has a character with which a call can end."""
        if isinstance(self.arguments, JsonArguments):
            closes = ["}" + self.arguments.close]
        else:
            arguments = self.arguments
            closes = [arguments.empty, arguments.value.close]
            closes.append((arguments.string or arguments.value).close)
        return any(close[-1:] in piece for close in closes)

    @property
    def is_distinct(self) -> bool:
        """Whether the trigger cannot be a part of an ordinary answer, as ``{"name": "`` can."""
        return bool(MARK.search(self.trigger)) or not self.trigger.startswith(("{", "[{", '"'))


@dataclass(frozen=True)
class Syntax:
    """All that has been learned from one chat template."""

    marks: Marks = field(default_factory=Marks)
    reasoning_open: str = ""
    reasoning_close: str = ""
    content_open: str = ""
    content_close: str = ""
    calls: CallSyntax | None = None
    why_no_calls: str = ""


@dataclass(frozen=True)
class OutputFormat:
    """How the replies to one request are parsed and constrained. It can be pickled."""

    syntax: Syntax = field(default_factory=Syntax)
    begins_in_reasoning: bool = False  # the prompt has opened the reasoning
    # The JSON schema of the parameters of each tool that may be called, by the tool's name.
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    grammar: str | None = None  # in llguidance's Lark


FREE_TEXT = OutputFormat()
