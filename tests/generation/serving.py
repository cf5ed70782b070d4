"""A scheduler over a cache pool, as the server has it, which notes all that it reports."""

from collections import defaultdict

import numpy as np

from sh_compile.generation import (
    CachePool,
    Failure,
    ReplyFactory,
    Request,
    SamplingParams,
    Scheduler,
)


def text(length, seed=0):
    return np.random.default_rng(seed).integers(3, 50, length)


class Served:
    def __init__(self, engine, max_batch, isolate_failures=True, **pool_settings):
        self.pool = CachePool(engine, max_batch, **pool_settings)
        replies = ReplyFactory(engine.bounds.vocab_size, engine.device.for_sampling(), None)
        self.scheduler = Scheduler(engine, self.pool, replies, isolate_failures=isolate_failures)
        self.ids = defaultdict(list)  # by request and choice
        self.reused = {}
        self.cache_use = {}
        self.failed = []

    def ask(self, request_id, prompt, count, pin=0, n=1, salt="", system=0, **settings):
        choices = dict.fromkeys(range(n), SamplingParams(max_new_tokens=count, **settings))
        self.scheduler.add(
            Request(request_id, prompt, choices, pin=pin, cache_salt=salt, system_length=system)
        )

    def step(self):
        for event in self.scheduler.step():
            if isinstance(event, Failure):
                self.failed.append(event.request_id)
            else:
                self.ids[event.request_id, event.choice].append(event.token)
                self.reused[event.request_id] = event.num_cached_tokens
                self.cache_use[event.request_id] = event.cache_use

    def finish(self):
        while self.scheduler.has_work:
            self.step()

    def turn(self, request_id, prompt, count=6, **options):
        """Answer a prompt, and return a next turn: it, its reply and some more tokens."""
        self.ask(request_id, prompt, count, **options)
        self.finish()
        return np.concatenate([prompt, self.ids[request_id, 0], text(9, request_id)])
