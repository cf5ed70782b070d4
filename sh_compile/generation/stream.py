"""A batch of replies as a Session hands them out: in pieces of text, and then whole."""

from collections.abc import Iterator
from typing import Any

from .request import TokenOutput
from .scheduler import Scheduler
from .stopping import FinishReason


class Text(str):
    """A reply's text. It also has the reply's token ``ids``, and what it was ``ended_by``."""

    ids: list[int]
    ended_by: FinishReason | None


class Stream(Iterator[Any]):
    """Yields pieces of text as they are generated; for a batch, pairs of a row and a piece."""

    def __init__(self, scheduler: Scheduler, *, is_batch: bool, has_text: bool) -> None:
        """The scheduler has a waiting request for each row, whose one choice is the row's index."""
        self._is_batch = is_batch
        self._has_text = has_text
        self._outputs: list[list[TokenOutput]] = [[] for _ in scheduler.waiting]
        self._events = _run(scheduler)

    def __next__(self) -> Any:
        for output in self._events:
            self._outputs[output.choice].append(output)
            if output.text:
                return (output.choice, output.text) if self._is_batch else output.text
        raise StopIteration

    @property
    def result(self) -> Any:
        """What ``Session.generate`` would return, as far as it has been streamed."""
        replies = [self._reply(outputs) for outputs in self._outputs]
        return replies if self._is_batch else replies[0]

    def _reply(self, outputs: list[TokenOutput]) -> Text | list[int]:
        ids = [output.token for output in outputs]
        if not self._has_text:
            return ids
        text = Text("".join(output.text for output in outputs))
        text.ids = ids
        text.ended_by = outputs[-1].finish_reason if outputs else None
        return text


def _run(scheduler: Scheduler) -> Iterator[TokenOutput]:
    """Yield the scheduler's tokens. Between two steps, the caller's own code runs."""
    while scheduler.has_work:
        outputs = [event for event in scheduler.step() if isinstance(event, TokenOutput)]
        sequences = scheduler.batch.cache.sequences
        yield from outputs
        if scheduler.has_work and scheduler.batch.cache.sequences is not sequences:
            raise ValueError("the cache has been used for something else during this stream")
