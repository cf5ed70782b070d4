"""Writes the grammar of one request's replies in llguidance's Lark, from a learned ``Syntax``.

    start: (reasoning_open TEXT reasoning_close)? (content_open JSON | calls)

A client's text gets into a grammar only as a JSON string or a JSON schema, so it adds no rule.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .bounds import with_limited_decimals
from .calls import KEY
from .literals import CALL_ID, CALL_INDEX, MARK, first_marker
from .schemas import ANNOTATIONS, DEFINITIONS, Schema, alternatives
from .syntax import ID_LENGTH, CallSyntax, JsonArguments, KeyedArguments, Syntax, ValueSyntax

ANY_TEXT = "/(?s:.*)/"
SOME_SPACE = r"/[ \n]{1,2}/?"  # SentencePiece begins a reply with a space
WILDCARDS = {CALL_ID: f"/[A-Za-z0-9]{{{ID_LENGTH}}}/", CALL_INDEX: "/[0-9]{1,3}/"}
NOT_TEXT = re.compile("([\ud800-\udfff])")  # a mark or a wildcard
# JSON goes on one line. Given free whitespace, a small model may write nothing else.
JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}
STRING_KEYWORDS = {"type", "enum", "minLength", "maxLength", "pattern"}


class GrammarWriter:
    """Collects the rules of one grammar. Most methods return an expression for use in a rule."""

    def __init__(self, syntax: Syntax, end_ids: Iterable[int]) -> None:
        """``end_ids`` are the tokens that end a reply. The sampler allows them, not the grammar."""
        self._syntax = syntax
        self._end_ids = frozenset(end_ids)
        self._rules: list[str] = []

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def reasoning(self, *, is_open: bool, may_open: bool) -> str:
        """The reasoning that may come before an answer. ``is_open`` if the prompt has begun it."""
        opening, close = self._syntax.reasoning_open, self._syntax.reasoning_close
        if is_open:
            return f"{self._text_until(close)} {SOME_SPACE}"
        if may_open and opening:
            thought = f"{self.literal(opening)} {self._text_until(close)}"
            return f"{SOME_SPACE} ({thought} {SOME_SPACE})?"
        return SOME_SPACE

    def json(self, schema: Schema) -> str:
        guided = {**with_limited_decimals(schema), "x-guidance": JSON_OPTIONS}
        return self._rule(f"%json {json.dumps(guided)}")

    def calls(self, tools: Mapping[str, Schema | None], *, is_parallel: bool) -> str:
        """Calls of these tools. Each is held to its parameters' schema, unless that is None."""
        assert self._syntax.calls is not None
        return self._calls_after(self._syntax.calls.open, tools, is_parallel)

    def text_or_calls(
        self, tools: Mapping[str, Schema | None], control_ids: Iterable[int], *, is_parallel: bool
    ) -> str:
        """Any text. But once it has the beginning of calls, it goes on as ``calls`` does.

        Without any ``tools``, the text cannot have a control token that begins calls.
        """
        syntax = self._syntax.calls
        assert syntax is not None
        trigger = syntax.trigger
        others = set(control_ids) - self._end_ids
        if MARK.match(trigger[-1]):
            others.discard(self._syntax.marks.token(trigger[-1]).id)
            head = f"{self._rule(ANY_TEXT)} {self.literal(trigger[-1])}"
        else:
            head = self._text_until(trigger)
        text = self._rule(ANY_TEXT)
        tokens = f"({text} <[{_id_ranges(others)}]>)*" if others else ""
        if not tools:
            return f"{tokens} {text}"
        calls = self._calls_after(syntax.open.removeprefix(trigger), tools, is_parallel)
        return f"{tokens} ({text} | {head} {calls})"

    def literal(self, literal: str) -> str:
        items = []
        for part in filter(None, NOT_TEXT.split(literal)):
            if MARK.match(part):
                items.append(f"<[{self._syntax.marks.token(part).id}]>")
            else:
                items.append(WILDCARDS.get(part) or _quoted(part))
        return " ".join(items)

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _text_until(self, literal: str, text: str = ANY_TEXT) -> str:
        """A text and then a literal, whose first marker ends the text."""
        marker = first_marker(literal)
        head, *tokens = NOT_TEXT.split(literal[: literal.index(marker) + len(marker)])
        lexeme = self._terminal(f"{text} {_quoted(head)}" if head else text)
        # A control token ends a lexeme by itself. Otherwise it must end at the first marker.
        rule = self._rule(lexeme, "" if tokens else "[lazy]")
        return f"{rule} {self.literal(literal[len(head) :])}"

    def _terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def _calls_after(
        self, opening: str, tools: Mapping[str, Schema | None], is_parallel: bool
    ) -> str:
        syntax = self._syntax.calls
        assert syntax is not None
        choices = []
        for name, parameters in tools.items():
            try:
                choices.append(f"{_quoted(name)} {self._arguments(syntax, parameters)}")
            except ValueError as error:
                raise ValueError(f"the parameters of {name} cannot be enforced: {error}") from None
        call = self._rule(" | ".join(choices))
        more = ""
        if is_parallel and syntax.separator is not None:
            more = f"({self.literal(syntax.separator)} {call})*"
        return f"{self.literal(opening)} {call} {more} {self._ending(syntax.close)}"

    def _ending(self, close: str) -> str:
        """What follows the last call. The reply may end where any turn's ending begins in it."""
        marks = list(MARK.finditer(close))
        ends = [x.start() for x in marks if self._syntax.marks.token(x[0]).id in self._end_ids]
        close = close[: min(ends, default=None)].rstrip()
        shared = [x.start() for x in marks if x[0] in self._syntax.content_close]
        own = close[: min(shared, default=None)].rstrip()
        rest = close[len(own) :]
        return f"{self.literal(own)} " + (f"({self.literal(rest)})?" if rest else SOME_SPACE)

    def _arguments(self, syntax: CallSyntax, parameters: Schema | None) -> str:
        arguments = syntax.arguments
        if isinstance(arguments, JsonArguments):
            schema = {"type": "object"} if parameters is None else _closed(parameters)
            opening, close = self.literal(arguments.open), self.literal(arguments.close)
            return f"{opening} {self.json(schema)} {close}"
        assert parameters is not None
        return self._keyed_arguments(arguments, parameters)

    def _keyed_arguments(self, syntax: KeyedArguments, parameters: Schema) -> str:
        """The arguments come in the schema's order. The rules are built from the last one back."""
        _check_keywords(parameters, OBJECT_KEYWORDS)
        properties = parameters.get("properties", {})
        required = parameters.get("required", [])
        if not isinstance(properties, Mapping) or not isinstance(required, list):
            raise ValueError("properties must be an object, and required a list")
        if not all(isinstance(key, str) and key in properties for key in required):
            raise ValueError("a required parameter is not among the properties")

        later = None  # the rule for one or more of the arguments after this one
        may_end = True  # whether none of those is required
        for key, schema in reversed(list(properties.items())):
            if not KEY.fullmatch(key):
                raise ValueError(f"this model cannot write the parameter's name {key[:80]!r}")
            choices = []
            for around, value, written in self._values(syntax, schema, parameters):
                endings = []
                if later is not None:
                    endings.append(f"{self.literal(around.next[written:])} {later}")
                if may_end:
                    endings.append(self.literal(around.close[written:]))
                opening = self.literal(around.open)
                choices.append(f"{_quoted(key)} {opening} {value} ({' | '.join(endings)})")
            if key in required:
                may_end = False
            elif later is not None:
                choices.append(later)
            if not choices:
                raise ValueError(f"no value fits the parameter {key[:80]!r}")
            later = self._rule(" | ".join(choices))

        choices = [] if later is None else [f"{self.literal(syntax.open)} {later}"]
        if may_end:
            choices.append(self.literal(syntax.empty))
        return f"({' | '.join(choices)})"

    def _values(
        self, syntax: KeyedArguments, schema: Any, root: Schema
    ) -> list[tuple[ValueSyntax, str, int]]:
        """List the ways to write one argument's value.

        Each has the syntax around the value, the value's expression, and how many characters of
        what follows the value that expression includes.
        """
        options = alternatives(schema, root)
        strings = []
        if syntax.string is not None:
            strings = [each for each in options if each.get("type") == "string" or not each]
        others = [each for each in options if each not in strings or not each]
        if not syntax.shows_types:
            if any(each and "type" not in each for each in others):
                raise ValueError(
                    "each parameter with constraints needs a type, or an anyOf of types"
                )
            if strings and any(len(each) > 1 for each in others):
                raise ValueError("this model's calls do not tell a string from a value's text")

        values = []
        if others:
            definitions = {name: root[name] for name in DEFINITIONS if name in root}
            _check_references(others)
            values.append((syntax.value, self.json({"anyOf": others, **definitions}), 0))
        for each in strings:
            assert syntax.string is not None
            around = syntax.string
            ending = around.close[: around.close.index(around.end) + len(around.end)]
            text = self._terminal(_string_expression(each, around.end))
            values.append((around, self._text_until(ending, text), len(ending)))
        return values


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _id_ranges(ids: Iterable[int]) -> str:
    """Write ids as ``1-3,7-7``. A tokenizer may have thousands of control tokens in a row."""
    ranges: list[list[int]] = []
    for id_ in sorted(ids):
        if ranges and ranges[-1][1] == id_ - 1:
            ranges[-1][1] = id_
        else:
            ranges.append([id_, id_])
    return ",".join(f"{first}-{last}" for first, last in ranges)


def _closed(parameters: Schema) -> Schema:
    """Allow no arguments beyond a plain list of parameters. A function would not take them."""
    properties, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = (
        set(parameters) <= OBJECT_KEYWORDS
        and isinstance(properties, Mapping)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
    return {"type": "object", **({"additionalProperties": False} if is_plain else {}), **parameters}


def _check_keywords(schema: Schema, supported: Iterable[str]) -> None:
    unknown = sorted(set(schema) - set(supported))
    if unknown:
        raise ValueError(
            f"{unknown[0][:80]} is not supported in this model's calls, which are no JSON"
        )


def _check_references(schema: Any) -> None:
    """A part of a schema is compiled on its own, so its references must not lead to the root."""
    if isinstance(schema, Mapping):
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference.split("/")[1:2] not in (
            ["$defs"],
            ["definitions"],
        ):
            raise ValueError(f"the reference {reference[:80]} does not lead into $defs")
        schema = list(schema.values())
    if isinstance(schema, list):
        for item in schema:
            _check_references(item)


def _string_expression(schema: Schema, end: str) -> str:
    """Return the expression for the unescaped strings that fit a schema and do not hold ``end``."""
    import llguidance

    _check_keywords(schema, STRING_KEYWORDS)
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    if not isinstance(least, int) or not (isinstance(most, int) or most == ""):
        raise ValueError("minLength and maxLength must be integers")
    conditions = [f"/(?s:.{{{least},{most}}})/"]
    if "enum" in schema:
        values = schema["enum"] if isinstance(schema["enum"], list) else []
        texts = [_quoted(value) for value in values if isinstance(value, str)]
        if not texts:
            raise ValueError("an enum of the type string has no string")
        conditions.append(f"({' | '.join(texts)})")
    if "pattern" in schema:
        conditions.append(f"/{llguidance.regex_to_lark(_whole_match(schema['pattern']), 'dw')}/")
    if not MARK.search(end):
        conditions.append(f"~({ANY_TEXT} {_quoted(end)} {ANY_TEXT})")
    return " & ".join(conditions)


def _whole_match(pattern: Any) -> str:
    """Turn a schema's pattern, which is searched for, into one that some fitting strings match."""
    if not isinstance(pattern, str):
        raise ValueError("a pattern must be a string")
    body = pattern.removeprefix("^")
    if body.endswith("$") and not body.endswith("\\$"):
        body = body[:-1]
    return f"(?:{body})"
