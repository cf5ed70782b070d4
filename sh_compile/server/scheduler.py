"""Continuous batching: a round reads a piece of one prompt, and decodes a token of every reply.

All follows from the order of its calls, so the ranks of a sharded model stay in step.
"""

import contextlib
import logging
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..generation import Ending, Reply, SamplingParams, Tokenizer
from ..runtime import Engine
from .places import Places

PIECE = 256  # tokens of a prompt between two decode steps


class Work(NamedTuple):
    """One prompt of a request."""

    request: int
    prompt: np.ndarray
    choices: dict[int, SamplingParams]  # for each of its replies, by their number in the request
    pin: int = 0
    alternatives: int | None = None  # to give with each token's log-probability; None for neither


class Token(NamedTuple):
    request: int
    choice: int
    text: str  # that has become certain
    ended_by: Ending | None
    logprobs: list[tuple[int, float]]  # of this token, and then of the alternatives
    reused: int  # tokens of the prompt that were not read again


class Failure(NamedTuple):
    request: int


Event = Token | Failure


class _Writing(NamedTuple):
    work: Work
    choice: int
    reply: Reply
    reused: int


@dataclass
class _Prompt:
    work: Work
    reused: int | None = None  # once reading has begun
    logits: np.ndarray | None = None  # once it has ended,
    replies: deque[_Writing] = field(default_factory=deque)  # with those that have no row yet


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        rows: int,
        tell: Callable[[Event], None],
        recovers: bool = True,
    ) -> None:
        """A rank must not recover from a failure, since the others may not have had it."""
        self.engine = engine
        self.tokenizer = tokenizer
        self.tell = tell
        self.recovers = recovers
        self.places = Places(engine, rows)
        self.waiting = deque[_Prompt]()  # the first is the one being read
        self.running: list[_Writing] = []  # in the order of the batch's rows
        self._dropped = set[int]()

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, work: Work) -> None:
        self.waiting.append(_Prompt(work))

    def drop(self, request: int) -> None:
        """Nobody wants its replies any more."""
        self.waiting = deque(x for x in self.waiting if x.work.request != request)
        self._dropped.add(request)

    def round(self) -> None:
        if self.waiting and self.waiting[0].logits is None:
            with self._on_its_own(self.waiting[0].work.request):
                self._read(self.waiting[0])
        try:
            self._retire()
            self._admit()
            self._decode()
        except Exception as error:  # none of the batch's rows can be trusted now
            self._fail({x.work.request for x in self.running}, error)
            self.running.clear()
            self.places.empty_batch()

    def warm_up(self) -> None:
        """Take each kind of step once, so that no request waits for a compiler."""
        engine = self.engine
        places = self.places
        twice_evicted = max([PIECE, *engine.budgets]) + engine.layout.chunk
        length = min(twice_evicted + 1, engine.bounds.longest or sys.maxsize)
        engine.runner.first_tokens = 0
        places.start(text := np.zeros(length, int), pin=0)
        engine.read(places.reader, [text])
        for rows in sorted({min(2**n, places.rows) for n in range(places.rows.bit_length() + 1)}):
            places.batch.resize(rows)
            engine.next_logits(places.batch, list(np.zeros((rows, 1), int)))
        if engine.layout.recall and places.rows > 1:  # which reads spans in a batch
            places.batch.resize(2)
            engine.read(places.batch, list(np.zeros((2, 2), int)))
        places.empty_batch()

    def _read(self, prompt: _Prompt) -> None:
        engine = self.engine
        work = prompt.work
        if prompt.reused is None:
            prompt.reused = self.places.start(work.prompt, work.pin)
        cache = self.places.reader
        steps = max(PIECE // engine.longest_step, 1)
        if all(engine.read_ahead(cache, work.prompt) for _ in range(steps)):
            return
        engine.begin(cache, [work.prompt])
        logits = engine.next_logits(cache, [work.prompt[cache.seen[0] :]])
        prompt.logits = engine.device.to_numpy(logits)[0]
        for choice, settings in work.choices.items():
            reply = Reply(work.prompt, settings, self.tokenizer, engine.bounds.vocab_size)
            prompt.replies.append(_Writing(work, choice, reply, prompt.reused))

    def _admit(self) -> None:
        """Give the replies to a prompt that has been read their rows, and their first tokens."""
        while self.waiting and not self.places.is_full:
            if (prompt := self.waiting[0]).logits is None:
                return
            self.running.append(prompt.replies.popleft())
            if not prompt.replies:
                self.waiting.popleft()
            self.places.join()
            self._choose(self.running[-1], prompt.logits)
            self._retire()

    def _decode(self) -> None:
        if written := [np.array(x.reply.ids[-1:]) for x in self.running]:
            self.engine.follow(self.places.batch, written)
            logits = self.engine.next_logits(self.places.batch, written)
            for writing, own in zip(self.running, self.engine.device.to_numpy(logits), strict=True):
                self._choose(writing, own)
            self._retire()

    def _choose(self, writing: _Writing, logits: np.ndarray) -> None:
        work, choice, reply, reused = writing
        with self._on_its_own(work.request):
            text = reply.advance(logits)
            logprobs = []
            if work.alternatives is not None:
                logprobs = _logprobs(logits, reply.ids[-1], work.alternatives)
            self.tell(Token(work.request, choice, text, reply.ended_by, logprobs, reused))

    def _retire(self) -> None:
        for row, (work, _, reply, _) in reversed(list(enumerate(self.running))):
            if reply.ended_by or work.request in self._dropped:
                seen = np.append(work.prompt, reply.ids).astype(np.int32)
                self.places.leave(row, seen[:-1] if reply.ended_by else None)
                self.running[row] = self.running[-1]
                self.running.pop()
        self._dropped.clear()

    @contextlib.contextmanager
    def _on_its_own(self, request: int) -> Iterator[None]:
        """Work that only one request depends on."""
        try:
            yield
        except Exception as error:
            self._fail({request}, error)

    def _fail(self, requests: set[int], error: Exception) -> None:
        if not self.recovers:
            raise error
        # Without its message, which might quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        logging.getLogger(__name__).error("%s while answering:\n%s", type(error).__name__, where)
        for request in sorted(requests):
            self.drop(request)
            self.tell(Failure(request))


def _logprobs(logits: np.ndarray, token: int, alternatives: int) -> list[tuple[int, float]]:
    """The model's own, before any temperature, bias or penalty."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-logprobs, min(alternatives, len(logprobs) - 1))[:alternatives]
    return [(int(t), float(logprobs[t])) for t in (token, *best[np.argsort(-logprobs[best])])]
