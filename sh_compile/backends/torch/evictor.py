"""Runs the eviction graphs of the torch back end."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ...layout import Layout
from ...policies.eviction import Eviction, eviction_kinds
from ...runtime import Job
from .blocks import CompiledBlock
from .device import TorchDevice

# On a CPU, compiling an eviction halves its time, but takes as long as thousands of them. That pays
# for a kind that has this many slots in a sequence, which the many kinds of a plan seldom have.
SLOTS_TO_COMPILE = 50_000

Evict = Callable[..., Sequence[Tensor]]  # an `Eviction` with its policy


class Evictor:
    def __init__(
        self, layout: Layout, functions: Mapping[Eviction, Evict], backend: str, device: TorchDevice
    ) -> None:
        self.functions = functions
        self.backend = backend
        self.device = device.name
        self.kinds = eviction_kinds(layout)
        self.slots_at_once = 16_000 if device.type == "cpu" else 200_000
        self.lock = threading.Lock()
        self.compiled: dict[Eviction, Evict] = {}
        slots = Counter[Eviction]()
        if backend != "eager" and device.type == "cpu":
            for kind in (kind for kind in self.kinds.values() if not kind.first):
                slots[kind] += kind.heads * kind.slots
        self.worth_compiling = {kind for kind, total in slots.items() if total >= SLOTS_TO_COMPILE}

    def __call__(self, jobs: Sequence[Job]) -> None:
        kinds: dict[Eviction, list[Job]] = {}
        for job in jobs:
            kinds.setdefault(self.kinds[job.group, job.first], []).append(job)
        for eviction, alike in kinds.items():
            run = self._one_by_one if eviction in self.worth_compiling else self._in_batches
            run(eviction, alike)

    def _one_by_one(self, eviction: Eviction, jobs: Sequence[Job]) -> None:
        inputs = [(torch.tensor([j.position]), torch.tensor([j.held]), *j.arrays) for j in jobs]
        evict = self._compile(eviction, inputs[0])
        for position, held, *tensors in inputs:
            torch._foreach_copy_(tensors, list(evict(position, held, *tensors)))

    def _compile(self, eviction: Eviction, inputs: Sequence[Tensor]) -> Evict:
        with self.lock:
            if eviction not in self.compiled:
                evict = self.functions[eviction]
                trace = make_fx(
                    lambda *x: evict(*x), tracing_mode="fake", _allow_non_fake_inputs=True
                )
                shapes = [tuple(x.shape) for x in inputs]
                block = CompiledBlock(
                    trace(*inputs), shapes, backend=self.backend, recurs=True, title="eviction"
                )
                self.compiled[eviction] = block.run_block
            return self.compiled[eviction]

    def _in_batches(self, eviction: Eviction, jobs: Sequence[Job]) -> None:
        """Uncompiled, one eviction is too small to keep a device busy."""
        most = max(self.slots_at_once // (eviction.heads * eviction.slots), 1)
        for batch in (jobs[start : start + most] for start in range(0, len(jobs), most)):
            numbers = torch.tensor([[[job.position], [job.held]] for job in batch])
            position, held = numbers.to(self.device, non_blocking=True).unbind(1)
            fields = list(zip(*(job.arrays for job in batch), strict=True))
            evict = torch.vmap(self.functions[eviction])
            for tensors, new in zip(
                fields, evict(position, held, *map(torch.stack, fields)), strict=True
            ):
                torch._foreach_copy_(tensors, new.unbind())
