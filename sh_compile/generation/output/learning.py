"""Learns a model's reply syntax from its chat template.

The template renders a few replies that differ in one thing, with stand-in words for the reasoning,
the answer, a tool's name and its arguments. What stands between those words is the syntax. It is
accepted only if another, harder call that the template renders is parsed back as it was.
"""

import contextlib
import json
import re
from typing import Any

from ..chat_options import NO_OPTIONS, ChatOptions
from ..template import ChatTemplate
from .calls import CallReader, NoMatchError
from .literals import (
    ATOM,
    CALL_ID,
    CALL_INDEX,
    FIRST_MARK,
    MARK,
    TAG,
    MarkedToken,
    Marks,
    after,
    common_start,
    first_marker,
)
from .syntax import CallSyntax, JsonArguments, KeyedArguments, Syntax, ValueSyntax

QUESTION = "questiontext"
ANSWER = "answertext"
THOUGHT = "thoughttext"
NAMES = "firsttool", "secondtool", "third_tool"
IDS = "callidone", "callidtwo"
STRINGS = {"keyone": "valueone", "keytwo": "valuetwo"}
NUMBERS = {"numberone": 7171, "numbertwo": 7272}
UNESCAPED = "back\\slash\n\"two\" 'one'"
HARDER = {"keyone": 'a "b"\n c', "keytwo": "7", "list": [1.5, "x", {"y": True}], "numberone": -7}

STRINGS_AS_JSON = re.compile(r'\{\s*"keyone":\s*"valueone",\s*"keytwo":\s*"valuetwo"\s*\}')
INDEX = re.compile(r"(?<!\w)[01](?!\w)")  # of the first or the second call
# The end of reasoning, in a template that only cuts it from earlier replies.
REASONING_END = re.compile(r"</(\w+:)?think(ing)?>|\[/THINK\]")


def _tool(name: str) -> dict[str, Any]:
    properties: dict[str, Any] = {key: {"type": "string"} for key in STRINGS}
    properties |= {key: {"type": "integer"} for key in NUMBERS}
    properties["list"] = {"type": "array", "items": {"type": "string"}}
    described = {key: schema | {"description": "One."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    return {"function": {"name": name, "description": "A tool.", "parameters": parameters}}


WITH_TOOLS = ChatOptions.checked(tools=list(map(_tool, NAMES)))


def learn_syntax(template: ChatTemplate, special_ids: frozenset[int]) -> Syntax:
    """Return what a template shows of its model's replies. It may be nothing."""
    try:
        return _Learner(template, special_ids).syntax()
    except ValueError as error:
        return Syntax(why_no_calls=str(error))


class _Learner:
    """Renders replies with one template. Its texts are literals, with marks for control tokens."""

    def __init__(self, template: ChatTemplate, special_ids: frozenset[int]) -> None:
        self._template = template
        self._special_ids = special_ids
        self._marked: dict[str, MarkedToken] = {}  # by their text, in the order of their marks
        self._options = WITH_TOOLS
        try:
            self._prompt = self._turn(None)
        except ValueError:
            self._options = NO_OPTIONS
            self._prompt = self._turn(None)
        self._plain = self._turn({"content": ANSWER})
        self._reasoning = self._learn_reasoning()

    def syntax(self) -> Syntax:
        calls = None
        why_no_calls = ""
        try:
            calls = self._learn_calls()
        except ValueError as error:
            why_no_calls = str(error)
        before, _, content_close = self._plain.partition(ANSWER)
        reasoning_open, reasoning_close = self._reasoning
        return Syntax(
            marks=self._marks(),
            reasoning_open=reasoning_open,
            reasoning_close=reasoning_close,
            content_open=self._own_part(before).strip(),
            content_close=content_close,
            calls=calls,
            why_no_calls=why_no_calls,
        )

    # Rendering.

    def _turn(self, reply: dict[str, Any] | None) -> str:
        """Return all that follows a user's text: a reply, or for None what prompts for one."""
        chat = [{"role": "user", "content": QUESTION}]
        if reply is not None:
            chat.append({"role": "assistant", **reply})
        parts = self._template.render(chat, self._options, add_generation_prompt=reply is None)
        return self._mark("".join(parts).rpartition(QUESTION)[2])

    def _calling(self, *calls: tuple[str, dict[str, Any]], **fields: str) -> str:
        """Render a reply with calls, each a name and its arguments."""
        tool_calls = [
            {"id": id_, "function": {"name": name, "arguments": arguments}}
            for id_, (name, arguments) in zip(IDS, calls, strict=False)
        ]
        return self._turn({"content": "", "tool_calls": tool_calls, **fields})

    def _mark(self, text: str) -> str:
        def mark(found: re.Match[str]) -> str:
            id_ = self._template.controls.id_of[found[0]]
            self._marked.setdefault(found[0], MarkedToken(id_, found[0], id_ in self._special_ids))
            return chr(FIRST_MARK + list(self._marked).index(found[0]))

        return self._template.controls.pattern.sub(mark, text)

    def _marks(self) -> Marks:
        return Marks(tuple(self._marked.values()))

    def _own_part(self, beginning: str) -> str:
        """Cut the turn's header and any empty reasoning from the beginning of a rendered reply."""
        own = beginning[len(common_start(self._prompt, beginning)) :]
        # A template may put a turn of its own between the user's and the one that it prompts for.
        last = "".join(ATOM.findall(self._prompt.rstrip())[-1:])
        if MARK.fullmatch(last) or re.fullmatch(TAG, last):
            own = own.rpartition(last)[2]
        for literal in self._reasoning:
            own = after(literal, own)
        return own

    # Reasoning.

    def _learn_reasoning(self) -> tuple[str, str]:
        """Return what opens and what closes the reasoning."""
        turns = []  # some templates print reasoning only before an answer, and some before calls
        with contextlib.suppress(ValueError):
            turns.append(self._turn({"content": ANSWER, "reasoning": THOUGHT}).partition(ANSWER)[0])
        with contextlib.suppress(ValueError):
            turns.append(self._calling((NAMES[0], {}), reasoning=THOUGHT).partition(NAMES[0])[0])
        halves = [turn.split(THOUGHT, 1) for turn in turns if THOUGHT in turn]
        endings = [ending for _, ending in halves]
        if not endings:
            return self._spelled_reasoning()
        close = common_start(*endings).strip() if len(endings) == 2 else ""
        close = close or first_marker(endings[0])
        if not close:
            return self._spelled_reasoning()

        before = halves[0][0]
        header = common_start(self._prompt, self._plain, before)
        for candidate in (before[len(header) :], self._prompt[len(header) :]):
            if candidate.strip() and first_marker(close) not in candidate:
                return candidate.strip(), close
        last_of_header = ATOM.findall(header.rstrip())[-1:]  # all replies begin with reasoning
        return "".join(last_of_header), close

    def _spelled_reasoning(self) -> tuple[str, str]:
        known = " ".join([self._template.source, *self._template.controls.reasoning])
        found = REASONING_END.search(known)
        if found is None:
            return "", ""
        return self._mark(found[0].replace("/", "")), self._mark(found[0])

    # Calls.

    def _learn_calls(self) -> CallSyntax:
        before, _, rest = self._calling((NAMES[0], STRINGS)).partition(NAMES[0])
        opening = _with_wildcards(self._own_part(before)).lstrip()
        if not first_marker(opening):
            raise ValueError("this model's chat template writes nothing that begins a tool call")
        as_json = STRINGS_AS_JSON.search(rest)
        last_part = as_json[0] if as_json else STRINGS["keytwo"]
        close, separator, ending = self._after_call(STRINGS, last_part)
        arguments: JsonArguments | KeyedArguments
        if as_json:
            arguments = JsonArguments(_with_wildcards(rest[: as_json.start()]), close)
        else:
            arguments = self._learn_keyed_arguments()
        calls = CallSyntax(opening, arguments, separator, ending)
        self._verify(calls)
        return calls

    def _after_call(self, arguments: dict[str, Any], last_part: str) -> tuple[str, str | None, str]:
        """Return what closes a call after ``last_part``, what leads to another, and to the end."""
        first = NAMES[0], arguments
        ending = _with_wildcards(self._calling(first).rpartition(last_part)[2])
        try:
            both = self._calling(first, (NAMES[1], {}))
        except ValueError:  # one call at a time; the turn's last control token is not a part of it
            last_mark = max((found.start() for found in MARK.finditer(ending)), default=len(ending))
            close = ending[:last_mark].rstrip()
            return close, None, ending[len(close) :]
        between = _with_wildcards(both.partition(NAMES[1])[0].rpartition(last_part)[2])
        close = common_start(between, ending).rstrip()
        if ending.rstrip() == close:  # a template may close the calls only if there are several
            ending = _with_wildcards(self._calling((NAMES[1], {}), first).rpartition(last_part)[2])
        return close, between[len(close) :], ending[len(close) :]

    def _learn_keyed_arguments(self) -> KeyedArguments:
        opening, string = self._learn_values(STRINGS)
        _, value = self._learn_values(NUMBERS)
        is_unescaped = UNESCAPED in self._calling((NAMES[0], {"keyone": UNESCAPED}))
        quote = string.open.removeprefix(value.open) if string.open.startswith(value.open) else ""
        return KeyedArguments(
            open=opening,
            empty=self._after_call({}, NAMES[0])[0],
            value=value,
            string=string if is_unescaped and string.end else None,
            quote="" if quote in ("'", '"') else quote,
        )

    def _learn_values(self, arguments: dict[str, Any]) -> tuple[str, ValueSyntax]:
        """Return what stands before the first of two arguments, and the syntax around each."""
        words = [NAMES[0], *(str(word) for pair in arguments.items() for word in pair)]
        found = re.search("(.*?)".join(words), self._calling((NAMES[0], arguments)), re.DOTALL)
        if found is None:
            raise ValueError("this model's chat template writes a call's arguments out of order")
        opening, value_open, following, _ = map(_with_wildcards, found.groups())
        close = self._after_call(arguments, words[-1])[0]
        return opening, ValueSyntax(value_open, following, close)

    def _verify(self, calls: CallSyntax) -> None:
        expected = [(NAMES[2], HARDER), (NAMES[0], {})][: 1 if calls.separator is None else 2]
        turn = self._calling(*expected)
        tools = {x["function"]["name"]: x["function"]["parameters"] for x in WITH_TOOLS.tools}
        start = turn.rfind(calls.trigger, 0, turn.find(NAMES[2]))
        reader = CallReader(calls, self._marks(), tools)
        found = []
        with contextlib.suppress(NoMatchError):
            for index in range(len(expected)):
                call, start = reader.read(turn, max(start, 0), is_first=index == 0)
                found.append((call.name, json.loads(call.arguments)))
        if found != expected:
            raise ValueError("this model's chat template writes calls that cannot be parsed back")


def _with_wildcards(literal: str) -> str:
    for id_ in IDS:
        literal = literal.replace(id_, CALL_ID)
    return INDEX.sub(CALL_INDEX, literal)
