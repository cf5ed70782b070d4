"""Splits a reply into its reasoning, its answer and its tool calls, while it is being written.

Text is held back only while it may yet turn out to be a part of the syntax. So the result does not
depend on how the text was cut into pieces.
"""

from collections.abc import Callable
from typing import NamedTuple

from .calls import CallReader, NoMatchError
from .literals import ATOM, MARK, after, first_marker, pattern, without_spaces
from .syntax import OutputFormat, ToolCall


class Delta(NamedTuple):
    """What a piece of a reply has added to each of its parts."""

    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    """Follows one reply. Each state is a method, which returns whether to go on at once."""

    def __init__(self, output_format: OutputFormat) -> None:
        syntax = output_format.syntax
        self.has_calls = False
        self._syntax = syntax
        self._calls = syntax.calls if output_format.tools else None
        self._tools = output_format.tools
        self._dropped_marks = dict.fromkeys(map(ord, MARK.findall(syntax.content_close)))
        self._state: Callable[[], bool] = self._before_reply
        self._drops_spaces = False  # those that come before the next text
        if output_format.begins_in_reasoning:
            self._enter(self._in_reasoning)
        self._is_first_call = True  # since the last trigger
        self._pending = ""
        self._piece = ""  # the latest
        self._is_last = False
        self._delta = Delta()

    def add(self, text: str, is_last: bool) -> Delta:
        """Take the next piece, with marks for control tokens. Return what has become certain."""
        self._pending += text
        self._piece = text
        self._is_last = is_last
        self._delta = Delta()
        while self._state():
            pass
        return self._delta

    # The states.

    def _before_reply(self) -> bool:
        opens_reasoning = self._skip(self._syntax.reasoning_open)
        if opens_reasoning:
            self._enter(self._in_reasoning)
        elif opens_reasoning is not None:
            self._state = self._before_content
        return opens_reasoning is not None

    def _in_reasoning(self) -> bool:
        markers = [first_marker(self._syntax.reasoning_close)]
        if self._calls is not None and self._calls.is_distinct:  # a model may forget to close it
            markers.append(self._calls.trigger)
        text, is_at_marker = self._take_until(markers)
        self._delta = self._delta._replace(reasoning=self._delta.reasoning + text)
        if is_at_marker:
            self._state = self._after_reasoning
        return is_at_marker

    def _after_reasoning(self) -> bool:
        is_closed = self._skip(self._syntax.reasoning_close)
        if is_closed is None:
            return False
        if not is_closed:
            self._pending = after(first_marker(self._syntax.reasoning_close), self._pending)
        self._enter(self._before_content)
        return True

    def _before_content(self) -> bool:
        if self._skip(self._syntax.content_open) is None:
            return False
        self._state = self._in_content
        return True

    def _in_content(self) -> bool:
        text, is_at_marker = self._take_until([self._calls.trigger] if self._calls else [])
        self._add_content(text)
        if is_at_marker:
            self._state = self._in_calls
            self._is_first_call = True
        return is_at_marker

    def _in_calls(self) -> bool:
        assert self._calls is not None
        if not self._is_last and not self._calls.may_end_in(self._piece):
            return False  # a long call would be read from its start at every token
        reader = CallReader(self._calls, self._syntax.marks, self._tools)
        try:
            call, stop = reader.read(self._pending, 0, is_first=self._is_first_call)
        except NoMatchError:
            if self._is_last:
                self._leave_calls(self._calls.trigger, self._calls.close)
            return self._is_last
        self._delta = self._delta._replace(tool_calls=(*self._delta.tool_calls, call))
        self._pending = self._pending[stop:]
        self._is_first_call = False
        self.has_calls = True
        return True

    # Their parts.

    def _enter(self, state: Callable[[], bool]) -> None:
        """Begin a part of the reply that follows a literal, and so drops its leading whitespace."""
        self._state = state
        self._drops_spaces = True

    def _leave_calls(self, trigger: str, close: str) -> None:
        """What is no call at the reply's end is content after all, apart from the calls' close."""
        if self._is_first_call:
            stop = self._pending.index(trigger) + len(trigger)
            self._add_content(self._shown(self._pending[:stop]))
            self._pending = self._pending[stop:]
            self._state = self._in_content
            return
        for atom in ATOM.findall(close):
            self._pending = after(atom, self._pending)
        self._enter(self._in_content)

    def _add_content(self, text: str) -> None:
        self._delta = self._delta._replace(content=self._delta.content + text)

    def _skip(self, literal: str) -> bool | None:
        """Drop a literal if the pending text begins with it. None means too soon to say."""
        if not literal:
            return False
        found = pattern(literal).match(self._pending)
        if found:
            self._pending = self._pending[found.end() :]
            return True
        may_follow = without_spaces(literal).startswith(without_spaces(self._pending))
        return None if may_follow and not self._is_last else False

    def _take_until(self, markers: list[str]) -> tuple[str, bool]:
        """Take the text before the first marker, and say whether there is one.

        The whitespace before a marker stays pending, and so does what may begin one.
        """
        text = self._pending
        found = [text.index(marker) for marker in markers if marker in text]
        stop = min(found, default=len(text))
        if not found and not self._is_last:
            stop -= max((_overlap(text, marker) for marker in markers), default=0)
        if markers and (found or not self._is_last):
            stop = len(text[:stop].rstrip())
        self._pending = text[stop:]
        return self._shown(text[:stop]), bool(found)

    def _shown(self, marked: str) -> str:
        text = self._syntax.marks.to_text(marked.translate(self._dropped_marks))
        if self._drops_spaces:
            text = text.lstrip()
            self._drops_spaces = not text
        return text


def _overlap(text: str, marker: str) -> int:
    """Return the length of the longest end of a text that begins a marker."""
    return next((n for n in range(len(marker) - 1, 0, -1) if text.endswith(marker[:n])), 0)
