"""Reads one tool call from a reply's text, in the syntax that has been learned for its model."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..chat_options import TOOL_NAME
from .literals import Marks, pattern
from .schemas import TYPES, Schema, types_of
from .syntax import CallSyntax, JsonArguments, KeyedArguments, ToolCall, ValueSyntax, new_call_id

KEY = re.compile(r"[\w$@.-]++(?: [\w$@.-]++)*+")
SPACES = re.compile(r"\s*+")
QUOTED = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""", re.DOTALL)
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
CONSTANT = re.compile("|".join(CONSTANTS))


class NoMatchError(Exception):
    """The text is not what was expected. It may only be incomplete."""


@dataclass(frozen=True)
class _Number:
    """A number as the model has written it. A float could lose digits, or overflow."""

    text: str

    @property
    def kind(self) -> str:
        return "integer" if self.text.lstrip("-").isdigit() else "number"


class CallReader:
    """Reads calls of some tools. Once it has read a call, no further text could change it."""

    def __init__(self, syntax: CallSyntax, marks: Marks, tools: Mapping[str, Schema]) -> None:
        """``tools`` has the schema of each tool's parameters, by the tool's name."""
        self._syntax = syntax
        self._marks = marks
        self._tools = tools

    def read(self, text: str, start: int, *, is_first: bool) -> tuple[ToolCall, int]:
        """Return the call at ``start`` and where it ends, or raise ``NoMatchError``."""
        lead = self._syntax.open if is_first else self._syntax.separator
        if lead is None:
            raise NoMatchError
        syntax = self._syntax.arguments
        quote = syntax.quote if isinstance(syntax, KeyedArguments) else ""
        scanner = _Scanner(text, start, self._marks, quote)
        scanner.expect(lead)
        name = scanner.take(TOOL_NAME)
        if name not in self._tools:
            raise NoMatchError
        try:
            if isinstance(syntax, JsonArguments):
                arguments = _json_arguments(scanner, syntax)
            else:
                arguments = self._keyed_arguments(scanner, syntax, self._tools[name])
            as_json = _to_json(arguments)
        except RecursionError:
            raise NoMatchError from None
        # Half of a surrogate pair cannot be sent as UTF-8, so it goes back to being an escape.
        as_json = as_json.encode(errors="backslashreplace").decode()
        return ToolCall(new_call_id(), name, as_json), scanner.position

    def _keyed_arguments(
        self, scanner: "_Scanner", syntax: KeyedArguments, parameters: Schema
    ) -> dict[str, Any]:
        arguments: dict[str, Any] = {}
        if scanner.skip(syntax.empty):
            return arguments
        scanner.expect(syntax.open)
        while True:
            key = scanner.take(KEY)
            if syntax.string is not None and scanner.skip(syntax.string.open):
                around = syntax.string
                text = scanner.unescaped_string(around)
                types = {"string"} if syntax.shows_types else types_of(key, parameters)
                arguments[key] = self._typed(text, types)
            else:
                around = syntax.value
                scanner.expect(around.open)
                arguments[key] = scanner.value()
            if scanner.skip(around.close):
                return arguments
            scanner.expect(around.next)

    def _typed(self, text: str, types: set[str] | None) -> Any:
        """Return the value that a text spells if the types allow it, or else the text."""
        if types == {"string"}:
            return text
        scanner = _Scanner(text.strip(), 0, self._marks)
        try:
            value = scanner.value()
        except NoMatchError:
            return text
        if scanner.position < len(scanner.text) or isinstance(value, str):
            return text
        kind = value.kind if isinstance(value, _Number) else TYPES[type(value)]
        is_allowed = types is None or "string" not in types or kind in types
        return value if is_allowed else text


def _to_json(value: Any) -> str:
    if isinstance(value, _Number):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(_to_json, value))}]"
    if isinstance(value, dict):
        members = (f"{_to_json(key)}: {_to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(members)}}}"
    return json.dumps(value, ensure_ascii=False)


def _json_arguments(scanner: "_Scanner", syntax: JsonArguments) -> dict[str, Any]:
    scanner.expect(syntax.open)
    arguments = scanner.value()
    if not isinstance(arguments, dict):
        raise NoMatchError
    scanner.expect(syntax.close)
    return arguments


class _Scanner:
    """A position in a text. Its values are JSON, or Python's literals, and keys need no quotes."""

    def __init__(self, text: str, position: int, marks: Marks, quote: str = "") -> None:
        """``quote`` is a third kind of quotation mark, between two of which nothing is escaped."""
        self.text = text
        self.position = position
        self._marks = marks
        self._quote = quote

    def skip(self, literal: str) -> bool:
        found = pattern(literal).match(self.text, self.position)
        if found:
            self.position = found.end()
        return found is not None

    def expect(self, literal: str) -> None:
        if not self.skip(literal):
            raise NoMatchError

    def take(self, expression: re.Pattern[str]) -> str:
        found = self._try(expression)
        if found is None:
            raise NoMatchError
        return found

    def value(self) -> Any:
        if self.skip("{"):
            return dict(self._items(self._member, "}"))
        if self.skip("["):
            return self._items(self.value, "]")
        if (number := self._try(NUMBER)) is not None:
            return _Number(number)
        if (constant := self._try(CONSTANT)) is not None:
            return CONSTANTS[constant]
        return self._string()

    def unescaped_string(self, around: ValueSyntax) -> str:
        """Read up to what ends an argument. Only the template's own whitespace is left out."""
        followers = pattern(around.close), pattern(around.next)
        stop = self.text.find(around.end, self.position)
        while stop >= 0 and not any(each.match(self.text, stop) for each in followers):
            stop = self.text.find(around.end, stop + 1)
        if stop < 0:
            raise NoMatchError
        string = self.text[self.position : stop]
        string = string.removeprefix(around.open[len(around.open.rstrip()) :])
        string = string.removesuffix(around.close[: around.close.index(around.end)])
        self.position = stop
        return self._marks.to_text(string)

    def _try(self, expression: re.Pattern[str]) -> str | None:
        spaces = SPACES.match(self.text, self.position)
        assert spaces is not None
        found = expression.match(self.text, spaces.end())
        if found is None:
            return None
        self.position = found.end()
        return found[0]

    def _items(self, read_item: Callable[[], Any], close: str) -> list[Any]:
        items: list[Any] = []
        while not self.skip(close):
            if items:
                self.expect(",")
            items.append(read_item())
        return items

    def _member(self) -> tuple[str, Any]:
        key = self._try(KEY) or self._string()
        self.expect(":")
        return key, self.value()

    def _string(self) -> str:
        if self._quote and self.skip(self._quote):
            string = self.unescaped_string(ValueSyntax("", self._quote, self._quote))
            self.expect(self._quote)
            return string
        quoted = self._marks.to_text(self.take(QUOTED))
        try:
            return json.loads(quoted, strict=False)
        except ValueError:
            try:
                return ast.literal_eval(quoted.replace("\n", "\\n"))
            except (ValueError, SyntaxError):
                raise NoMatchError from None
