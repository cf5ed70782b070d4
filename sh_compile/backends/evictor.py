"""Runs the eviction graphs of the torch back end."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ..cache.eviction import Eviction, Job
from ..cache.layout import Layout
from ..policies import Policy
from .blocks import CompiledBlock

# On a CPU, compiling an eviction halves its time, but takes as long as thousands of them. That pays
# for a kind that has this many slots in a sequence, which the many kinds of a plan seldom have.
SLOTS_TO_COMPILE = 50_000


class Evictor:
    def __init__(self, layout: Layout, policy: Policy, backend: str, device: torch.device) -> None:
        self.policy, self.backend, self.device = policy, backend, device
        self.slots_at_once = 16_000 if device.type == "cpu" else 200_000
        self.lock = threading.Lock()
        self.compiled: dict[Eviction, Callable[..., list[Tensor]]] = {}
        slots = Counter[Eviction]()
        for group in layout.groups:
            if backend != "eager" and device.type == "cpu" and not group.ring:
                slots[Eviction.of(layout, group, first=False)] += len(group.heads) * group.slots
        self.worth_compiling = {kind for kind, total in slots.items() if total >= SLOTS_TO_COMPILE}

    def __call__(self, jobs: Sequence[Job]) -> None:
        kinds: dict[Eviction, list[Job]] = {}
        for job in jobs:
            kinds.setdefault(job.eviction, []).append(job)
        for eviction, alike in kinds.items():
            run = self._one_by_one if eviction in self.worth_compiling else self._in_batches
            run(eviction, alike)

    def _one_by_one(self, eviction: Eviction, jobs: Sequence[Job]) -> None:
        inputs = [(torch.tensor([job.seen]), *job.tensors) for job in jobs]
        evict = self._compile(eviction, inputs[0])
        for seen, *tensors in inputs:
            torch._foreach_copy_(tensors, evict(seen, *tensors))

    def _compile(self, eviction: Eviction, inputs: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        with self.lock:
            if eviction not in self.compiled:
                trace = make_fx(
                    lambda *inputs: eviction(self.policy, *inputs),
                    tracing_mode="fake",
                    _allow_non_fake_inputs=True,
                )
                shapes = [tuple(x.shape) for x in inputs]
                block = CompiledBlock(trace(*inputs), shapes, self.backend, recurs=True)
                self.compiled[eviction] = block.run_block
            return self.compiled[eviction]

    def _in_batches(self, eviction: Eviction, jobs: Sequence[Job]) -> None:
        """Uncompiled, one eviction is too small to keep a device busy."""
        most = max(self.slots_at_once // (eviction.heads * eviction.slots), 1)
        for batch in (jobs[start : start + most] for start in range(0, len(jobs), most)):
            seen = torch.tensor([[job.seen] for job in batch]).to(self.device, non_blocking=True)
            fields = list(zip(*(job.tensors for job in batch), strict=True))
            evict = torch.vmap(functools.partial(eviction, self.policy))
            for tensors, new in zip(fields, evict(seen, *map(torch.stack, fields)), strict=True):
                torch._foreach_copy_(tensors, new.unbind())
