"""What ``/metrics`` tells."""

import time
from collections.abc import AsyncIterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .exchange import Exchange
from .scheduler import Scheduler, Token, Work

SECONDS = [0.005 * 2**n for n in range(16)]


class Metrics:
    def __init__(self, scheduler: Scheduler, exchange: Exchange) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        gauges = {
            "rows": ("Replies that fit at a time", lambda: scheduler.places.rows),
            "rows_running": ("Replies being written", lambda: len(scheduler.running)),
            "rows_kept": ("Conversations kept for a next turn", lambda: len(scheduler.places.kept)),
            "prompts_waiting": ("Prompts without a row yet", lambda: len(scheduler.waiting)),
            "requests_open": ("Requests in hand", lambda: len(exchange)),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"sh_compile_{name}", meaning, registry=registry).set_function(read)
        self.tokens = Counter("sh_compile_tokens", "Tokens", ["kind"], registry=registry)
        self.ends = Counter("sh_compile_replies", "Replies", ["ended_by"], registry=registry)
        self.turned_away = Counter("sh_compile_queue_full", "Requests refused", registry=registry)
        self.waits = Histogram(
            "sh_compile_token_seconds",
            "Time to a reply's first token, and to each later one",
            ["token"],
            buckets=SECONDS,
            registry=registry,
        )

    async def watch(
        self, works: Sequence[Work], tokens: AsyncIterator[Token], since: float
    ) -> AsyncIterator[Token]:
        prompts = {min(work.choices): len(work.prompt) for work in works}
        latest = dict[int, float]()
        async for token in tokens:
            now = time.monotonic()
            which = "later" if token.choice in latest else "first"
            self.waits.labels(which).observe(now - latest.get(token.choice, since))
            latest[token.choice] = now
            self.tokens.labels("written").inc()
            if length := prompts.pop(token.choice, 0):
                self.tokens.labels("read").inc(length - token.reused)
                self.tokens.labels("reused").inc(token.reused)
            if token.ended_by:
                self.ends.labels(token.ended_by).inc()
            yield token
