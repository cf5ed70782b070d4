"""Where a reply ends: at an end-of-sequence token, at a stop string, or at its length."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .params import SamplingParams

FinishReason = Literal["eos", "stop_string", "length", "tool_calls"]


class Mark(NamedTuple):
    """One character that stands for a control token in a reply's text, so that it can be parsed."""

    character: str
    token_text: str


class StopChecker:
    """Follows one reply. It holds back text that may turn out to begin a stop string."""

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.finish_reason: FinishReason | None = None
        self._num_tokens = 0
        self._held_back = ""
        # What is passed on for each of its characters: itself, or for a special token's nothing.
        self._passed_on: list[str] = []

    def add_token(self, token: int) -> None:
        self._num_tokens += 1
        if token in self.params.eos_token_id:
            self.finish_reason = "eos"
        elif self._num_tokens == self.params.max_new_tokens:
            self.finish_reason = "length"

    def add_text(self, new_text: str, skipped: str = "", mark: Mark | None = None) -> str:
        """Take the latest token's text, and return the text that is now sure to be in the reply.

        ``skipped`` is the text of a special token. It is never returned, but may stop the reply.
        If the token has a ``mark``, that is returned in place of the token's text.
        """
        if not self.params.stop_strings and mark is None:
            return new_text
        if self.finish_reason == "eos":
            skipped = ""
        text = self._held_back + new_text + skipped
        passed_on = [*self._passed_on, *new_text, *[""] * len(skipped)]
        if mark is not None and (new_text + skipped).endswith(mark.token_text):
            length = len(mark.token_text)
            passed_on[-length:] = [*[""] * (length - 1), mark.character]
        everywhere = range(len(text))
        shown = [index for index in everywhere if passed_on[index] == text[index]]
        # A stop string counts whether it includes the special tokens or spans them.
        views = [_View(text, everywhere), _View("".join(text[index] for index in shown), shown)]

        stops = self.params.stop_strings
        matches = [index for view in views for index in view.matches(stops)]
        certain = len(text)
        if matches:
            self.finish_reason = "stop_string"
            certain = min(matches)
        elif self.finish_reason is None:
            beginnings = (index for view in views for index in view.beginnings(stops))
            certain = min(beginnings, default=certain)
        self._held_back = text[certain:]
        self._passed_on = passed_on[certain:]
        return "".join(passed_on[:certain])


class _View(NamedTuple):
    """Some of a text's characters, and the index that each has in the text."""

    text: str
    indices: Sequence[int]

    def matches(self, stops: Sequence[str]) -> list[int]:
        """List where each stop string first occurs."""
        return [self.indices[self.text.index(stop)] for stop in stops if stop in self.text]

    def beginnings(self, stops: Sequence[str]) -> Iterator[int]:
        """Yield the first place from which the rest of the text begins a stop string, if any."""
        for start, index in enumerate(self.indices):
            if any(stop.startswith(self.text[start:]) for stop in stops):
                yield index
                return
