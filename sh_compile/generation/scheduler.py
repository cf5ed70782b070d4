"""The request loop, with continuous batching and chunked prefill.

    scheduler.add(request)
    while scheduler.has_work:
        for event in scheduler.step():
            ...

A step decodes a token of every running reply, or several if it has guessed them (see
``runtime/drafts``). It then prefills a chunk of the oldest waiting prompt. In a sharded model all
follows from the order of the calls, so the ranks stay in step.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from ..runtime import Array, Cache, Engine, Speculator
from .batch import Batch
from .output import ConstraintError
from .reply import Reply, ReplyFactory
from .request import Event, Failure, Request, TokenOutput
from .sampler import Sampler
from .scoring import PromptScorer

PREFILL_CHUNK = 256  # about so many tokens of a prompt are prefilled between two decode steps


@dataclass
class _Prefill:
    """The requests that are being prefilled, one in each row of ``cache``."""

    requests: list[Request]
    cache: Cache
    num_cached_tokens: list[int]  # what each row held of its prompt at the start
    scorer: PromptScorer | None  # if the log-probabilities of a lone prompt are wanted
    logits: Array | None = None  # once the prefill is done
    # The (row, choice) of each reply that has no row in the batch yet.
    unstarted: deque[tuple[int, int]] = field(default_factory=deque)


class Scheduler:
    """Generates the replies to requests, in the rows of ``batch``."""

    def __init__(
        self, engine: Engine, batch: Batch, replies: ReplyFactory, *, isolate_failures: bool = False
    ) -> None:
        """With ``isolate_failures``, an error ends only the requests that it touches.

        It is then reported as a ``Failure``, and not raised. A rank of a sharded model must not go
        on after an error, since the other ranks may not have had it.
        """
        self.engine = engine
        self.batch = batch
        self.waiting = deque[Request]()  # those being prefilled come first
        self._replies = replies
        self._isolate_failures = isolate_failures
        self._sampler = Sampler(engine.device)
        self._speculator = Speculator(engine, waits_for_all_rows=batch.waits_for_all_rows)
        self._prefill: _Prefill | None = None
        self._aborted: set[int] = set()  # requests whose running replies have yet to leave

    @property
    def running(self) -> list[Reply]:
        return [reply for reply in self.batch.replies if reply is not None]

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def tokens_to_prefill(self) -> int:
        """What is left of the longest prompt that is being prefilled."""
        if self._prefill is None:
            return 0
        rows = zip(self._prefill.requests, self._prefill.cache.seen, strict=True)
        return max(len(request.prompt) - seen for request, seen in rows)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def abort(self, request_id: int) -> None:
        """Drop a request whose replies nobody wants any more. An unknown id is ignored."""
        self.waiting = deque(request for request in self.waiting if request.id != request_id)
        if self._prefill and any(request.id == request_id for request in self._prefill.requests):
            self._prefill = None
        self._aborted.add(request_id)

    def step(self) -> Iterator[Event]:
        """Take one step, and yield its events as they happen. The caller must take them all."""
        try:
            self._retire()
            yield from self._decode()
        except Exception as error:
            yield from self._fail_batch(error)
        try:
            self._prefill_chunk()
        except Exception as error:
            failed = self._prefill.requests if self._prefill else [self.waiting[0]]
            yield from self._fail({request.id for request in failed}, error)
        try:
            yield from self._admit()
        except Exception as error:
            yield from self._fail_batch(error)

    def step_or_raise(self) -> list[TokenOutput]:
        """Take one step, for a caller to whom all requests belong. Any failure is raised."""
        outputs = []
        for event in list(self.step()):
            if isinstance(event, Failure):
                raise event.error
            outputs.append(event)
        return outputs

    def _decode(self) -> Iterator[Event]:
        """Sample from one step's logits, again and again for the replies whose drafts hold."""
        rows = self.batch.replies
        replies = {row: reply for row, reply in enumerate(rows) if reply is not None}
        if not replies:
            return
        tokens = [None if reply is None else reply.last_token for reply in rows]
        speculations = [None if reply is None else reply.speculation for reply in rows]
        events: list[Event] = []  # they wait until the cache is whole again
        with closing(self._speculator.decode(self.batch.cache, tokens, speculations)) as step:
            self._note_cache_use()
            while replies:
                events += self._sample(step.logits(list(replies)), list(replies.values()))
                replies = {
                    row: reply
                    for row, reply in replies.items()
                    if self._goes_on(reply) and step.accept(row, reply.last_token)
                }
        yield from events
        self._retire()

    def _start_prefill(self) -> _Prefill:
        cache = self.batch.start_prefill(self.waiting)
        requests = list(self.waiting)[: cache.batch_size]
        first = requests[0]
        scorer = None
        if first.num_prompt_logprobs is not None:
            # The reply must be the same as without scores, so recall gets the row in time.
            recall_point = self.engine.recall_point(first.prompt, first.pin)
            scorer = PromptScorer(
                self.engine, cache, first.prompt, first.num_prompt_logprobs, fork_at=recall_point
            )
        return _Prefill(requests, cache, cache.seen, scorer)

    def _prefill_chunk(self) -> None:
        if self._prefill is None and self.waiting:
            self._prefill = self._start_prefill()
        prefill = self._prefill
        if prefill is None or prefill.logits is not None:
            return
        prompts = [request.prompt for request in prefill.requests]
        if len(prompts) == 1:  # several are prefilled together only when nothing else is running
            steps = max(PREFILL_CHUNK // self.engine.executor.longest_step, 1)
            if prefill.scorer is not None and all(prefill.scorer.step() for _ in range(steps)):
                return
            if all(self.batch.prefill_chunk(prefill.cache, prompts[0]) for _ in range(steps)):
                return
        prefill.logits = self.engine.prefill(prefill.cache, prompts)
        for row, request in enumerate(prefill.requests):
            prefill.unstarted.extend((row, choice) for choice in request.choices)

    def _admit(self) -> Iterator[Event]:
        """Give the replies to prefilled prompts their rows of the batch, and their first tokens."""
        while self._prefill and self._prefill.logits is not None and not self.batch.is_full:
            prefill = self._prefill
            rows = []
            replies = []
            while prefill.unstarted and not self.batch.is_full:
                row, choice = prefill.unstarted.popleft()
                request = prefill.requests[row]
                scores = None if prefill.scorer is None else prefill.scorer.result
                reply = self._replies.start(request, choice, prefill.num_cached_tokens[row], scores)
                self.batch.join(reply, row)
                rows.append(row)
                replies.append(reply)
            if not prefill.unstarted:
                for _ in prefill.requests:
                    self.waiting.popleft()
                self._prefill = None
            assert prefill.logits is not None
            logits = prefill.logits[self.engine.device.array(np.array(rows))]
            self._note_cache_use()
            yield from self._sample(logits, replies)
            self._retire()

    def _sample(self, logits: Array, replies: list[Reply]) -> Iterator[Event]:
        """Give each reply its next token from its row of the logits."""
        states = [reply.sampling for reply in replies]
        for reply, sample in zip(replies, self._sampler.sample(logits, states), strict=True):
            if reply.request.id in self._aborted:
                continue
            try:
                output = reply.append(sample)
            except ConstraintError as error:  # all ranks of a sharded model have it alike
                self.abort(reply.request.id)
                yield Failure(reply.request.id, error)
            except Exception as error:
                yield from self._fail({reply.request.id}, error)
            else:
                yield output

    def _goes_on(self, reply: Reply) -> bool:
        return not reply.is_finished and reply.request.id not in self._aborted

    def _note_cache_use(self) -> None:
        cache = self.batch.cache
        rows = zip(self.batch.replies, cache.evicted, cache.recalled, strict=True)
        for reply, evicted, spans in rows:
            if reply is not None:
                reply.cache_use = reply.cache_use.updated(evicted, spans)

    def _retire(self) -> None:
        rows = enumerate(self.batch.replies)
        leaving = {row: reply for row, reply in rows if reply and not self._goes_on(reply)}
        if self.batch.needs_whole_replies:
            speculations = {row: x.speculation for row, x in leaving.items() if x.speculation}
            self._speculator.catch_up(self.batch.cache, speculations)
        for reply in reversed(leaving.values()):
            self.batch.leave(reply)
        self._aborted.clear()

    def _fail_batch(self, error: Exception) -> Iterator[Event]:
        """End all replies that have started or were starting. No row can be trusted any more."""
        requests = [reply.request for reply in self.running]
        if self._prefill and self._prefill.logits is not None and not self.batch.is_full:
            requests += self._prefill.requests
        yield from self._fail({request.id for request in requests}, error)
        self.batch.reset()

    def _fail(self, request_ids: set[int], error: Exception) -> Iterator[Event]:
        if not self._isolate_failures:
            raise error
        for request_id in sorted(request_ids):
            self.abort(request_id)
            yield Failure(request_id, error)
