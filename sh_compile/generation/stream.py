"""A batch of replies as a Session hands them out: in pieces of text, and then whole."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ..progress import prefilling
from ..runtime import DraftUse
from .request import CacheUse, TokenOutput
from .scheduler import Scheduler
from .stopping import FinishReason


class _Outcome:
    """What a reply says of itself, with or without a text."""

    ids: list[int]  # all of its tokens, also those of its reasoning and its calls
    ended_by: FinishReason | None
    evicted: int  # the tokens of the prompt and the reply that the cache has no slots for
    recalled: list[tuple[int, int]]  # (start, stop) of the spans that recall has had back for it
    drafted: int  # the tokens that were guessed from the text, and verified
    accepted: int  # those of them that were right, and so took no step of their own

    def _describe(self, outputs: Sequence[TokenOutput]) -> None:
        cache_use = outputs[-1].cache_use if outputs else CacheUse()
        self.ids = [output.token for output in outputs]
        self.ended_by = outputs[-1].finish_reason if outputs else None
        self.evicted = cache_use.evicted
        self.recalled = list(cache_use.recalled)
        self.drafted, self.accepted = outputs[-1].draft_use if outputs else DraftUse()


class Ids(list[int], _Outcome):
    """The reply of a model without a tokenizer."""

    @classmethod
    def of(cls, outputs: Sequence[TokenOutput]) -> "Ids":
        ids = cls(output.token for output in outputs)
        ids._describe(outputs)
        return ids


class Text(str, _Outcome):
    """A reply's answer. Its ``reasoning`` and its ``tool_calls`` are kept apart from that."""

    reasoning: str
    tool_calls: list[dict[str, Any]]  # in OpenAI's shape, with the arguments as JSON text

    @classmethod
    def of(cls, outputs: Sequence[TokenOutput]) -> "Text":
        text = cls("".join(output.text for output in outputs))
        text._describe(outputs)
        text.reasoning = "".join(output.reasoning for output in outputs)
        text.tool_calls = [call.as_json() for output in outputs for call in output.tool_calls]
        return text

    @property
    def message(self) -> dict[str, Any]:
        """The whole reply as an assistant's message, to append to the chat."""
        message: dict[str, Any] = {"role": "assistant", "content": str(self)}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class Stream(Iterator[Any]):
    """Yields pieces of the answer as they come; for a batch, pairs of a row and a piece."""

    def __init__(self, scheduler: Scheduler, *, is_batch: bool, has_text: bool) -> None:
        """The scheduler has a waiting request for each row, whose one choice is the row's index."""
        self._is_batch = is_batch
        self._has_text = has_text
        self._outputs: list[list[TokenOutput]] = [[] for _ in scheduler.waiting]
        self._steps = _run(scheduler)
        self._pending = deque[list[TokenOutput]]()  # of the latest step, for each row

    def __next__(self) -> Any:
        """A piece has all of a row's tokens from one step, so the cache is never ahead of it."""
        while True:
            if not self._pending:
                self._pending.extend(_by_row(next(self._steps)))
                continue
            outputs = self._pending.popleft()
            row = outputs[0].choice
            self._outputs[row] += outputs
            if text := "".join(output.text for output in outputs):
                return (row, text) if self._is_batch else text

    @property
    def result(self) -> Any:
        """What ``Session.generate`` would return, as far as it has been streamed."""
        replies = [Text.of(x) if self._has_text else Ids.of(x) for x in self._outputs]
        return replies if self._is_batch else replies[0]


def _by_row(outputs: list[TokenOutput]) -> list[list[TokenOutput]]:
    rows: dict[int, list[TokenOutput]] = {}
    for output in outputs:
        rows.setdefault(output.choice, []).append(output)
    return list(rows.values())


def _run(scheduler: Scheduler) -> Iterator[list[TokenOutput]]:
    """Yield the tokens of each step. Between two steps, the caller's own code runs."""
    while scheduler.has_work:
        outputs = scheduler.step_or_raise() or _finish_prefill(scheduler)
        sequences = scheduler.batch.cache.sequences
        yield outputs
        if scheduler.has_work and scheduler.batch.cache.sequences is not sequences:
            raise ValueError("the cache has been used for something else during this stream")


def _finish_prefill(scheduler: Scheduler) -> list[TokenOutput]:
    """Take steps until the first tokens come, under a progress bar if that will be long."""
    outputs: list[TokenOutput] = []
    with prefilling(scheduler.tokens_to_prefill) as show_rest:
        while scheduler.has_work and not (outputs := scheduler.step_or_raise()):
            show_rest(scheduler.tokens_to_prefill)
    return outputs
