"""The Prometheus metrics at ``/metrics``."""

import time
from collections.abc import AsyncIterator, Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..generation import CachePool, Request, Scheduler, TokenOutput
from ..runtime import DraftUse
from .request_queue import RequestQueue

LATENCY_BUCKETS = [0.005 * 2**exponent for exponent in range(16)]  # seconds


class Metrics:
    """The metrics of one API key's requests, which say nothing of any other key's.

    Gauges look at the scheduler when they are asked, and counters add up what has happened.
    """

    def __init__(
        self, scheduler: Scheduler, pool: CachePool, queue: RequestQueue, tenant: str
    ) -> None:
        """``tenant`` names the key's holder, and is the ``cache_salt`` of that key's requests."""

        def running() -> int:
            replies = pool.replies.copy()  # the model's thread changes it
            return sum(x is not None and x.request.cache_salt == tenant for x in replies)

        def waiting() -> int:
            return sum(request.cache_salt == tenant for request in scheduler.waiting.copy())

        def cached() -> int:
            return sum(prefix.salt == tenant for prefix in pool.prefixes)

        self.registry = CollectorRegistry()
        self._gauge("rows", "Replies that fit at a time", lambda: pool.max_batch)
        self._gauge("rows_running", "Replies being generated", running)
        self._gauge("rows_kept", "Checkpoints in the prefix cache", cached)
        self._gauge("prompts_waiting", "Prompts without a row yet", waiting)
        self._gauge("requests_open", "Requests running or waiting", lambda: queue.count(tenant))
        self.tokens = Counter("sh_compile_tokens", "Tokens", ["kind"], registry=self.registry)
        for kind in ("drafted", "accepted"):
            self.tokens.labels(kind)  # so that a server without drafts shows zeros
        self.replies = Counter(
            "sh_compile_replies", "Replies", ["ended_by"], registry=self.registry
        )
        self.queue_full = Counter(
            "sh_compile_queue_full", "Requests refused", registry=self.registry
        )
        self.latency = Histogram(
            "sh_compile_token_seconds",
            "Time to a reply's first token, and to each later one",
            ["token"],
            buckets=LATENCY_BUCKETS,
            registry=self.registry,
        )

    async def watch(
        self, requests: Sequence[Request], outputs: AsyncIterator[TokenOutput], arrival: float
    ) -> AsyncIterator[TokenOutput]:
        """Pass on the tokens of one HTTP request, and count them. ``arrival`` is when it came."""
        # A prompt is counted once, at the first token of its first choice.
        uncounted_prompts = {min(request.choices): len(request.prompt) for request in requests}
        last_token_time: dict[int, float] = {}
        counted: dict[int, DraftUse] = {}
        async for output in outputs:
            now = time.monotonic()
            which = "later" if output.choice in last_token_time else "first"
            self.latency.labels(which).observe(now - last_token_time.get(output.choice, arrival))
            last_token_time[output.choice] = now
            self.tokens.labels("written").inc()
            self._count_drafts(counted.get(output.choice, DraftUse()), output.draft_use)
            counted[output.choice] = output.draft_use
            if output.choice in uncounted_prompts:
                prompt_length = uncounted_prompts.pop(output.choice)
                self.tokens.labels("read").inc(prompt_length - output.num_cached_tokens)
                self.tokens.labels("reused").inc(output.num_cached_tokens)
            if output.finish_reason is not None:
                self.replies.labels(output.finish_reason).inc()
            yield output

    def _count_drafts(self, before: DraftUse, now: DraftUse) -> None:
        if now != before:
            self.tokens.labels("drafted").inc(now.drafted - before.drafted)
            self.tokens.labels("accepted").inc(now.accepted - before.accepted)

    def _gauge(self, name: str, meaning: str, read: Callable[[], int]) -> None:
        Gauge(f"sh_compile_{name}", meaning, registry=self.registry).set_function(read)
