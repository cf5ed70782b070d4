"""Runs the evictions of the torch back end.

A *job* frees cache slots in one row of one *group*: the heads of a layer that have the same number
of slots. Groups of the same shape have the same *kind* of eviction, and share its compiled code. A
*plan* gives heads different numbers of slots, and so makes many kinds.
"""

import functools
import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ...frontend.patches import tracing
from ...layout import Layout
from ...policies.eviction import Eviction, eviction_kinds
from ...runtime import Job
from .blocks import CompiledBlock
from .device import TorchDevice

# On a CPU, compiling an eviction halves its time, but takes as long as thousands of them. That pays
# for a kind that has this many slots in a sequence, which the many kinds of a plan seldom have.
SLOTS_TO_COMPILE = 50_000
# On a GPU, even a small eviction takes hundreds of launches unless it is compiled. Of a plan's
# many kinds, those that most groups have are compiled.
MOST_KINDS_ON_GPU = 4
# The slots in one batch of jobs, which bound its scratch memory.
SLOTS_IN_CPU_BATCH = 16_000
SLOTS_IN_GPU_BATCH = 2**18

Evict = Callable[..., Sequence[Tensor]]  # an `Eviction` with its policy


class Evictor:
    """Runs jobs in place. A row's first eviction happens only once, and is never compiled."""

    def __init__(
        self, layout: Layout, functions: Mapping[Eviction, Evict], backend: str, device: TorchDevice
    ) -> None:
        self.functions = functions
        self.backend = backend
        self.device = device
        self.kinds = eviction_kinds(layout)
        self.lock = threading.Lock()
        self.compiled: dict[Eviction, Evict] = {}
        self.groups = Counter(kind for kind in self.kinds.values() if not kind.first)
        self.worth_compiling = self._choose_kinds_to_compile()

    def __call__(self, jobs: Sequence[Job]) -> None:
        by_kind = defaultdict[Eviction, list[Job]](list)
        for job in jobs:
            by_kind[self.kinds[job.group, job.first]].append(job)
        for kind, alike in by_kind.items():
            if kind in self.worth_compiling and self.device.type == "cpu":
                self._run_one_by_one(kind, alike)
            else:
                self._run_in_batches(kind, alike)

    def _choose_kinds_to_compile(self) -> set[Eviction]:
        if self.backend == "eager" or self.device.type not in ("cpu", "cuda"):
            return set()
        if self.device.type == "cuda":
            return {kind for kind, _ in self.groups.most_common(MOST_KINDS_ON_GPU)}
        return {
            kind
            for kind, groups in self.groups.items()
            if groups * kind.heads * kind.slots >= SLOTS_TO_COMPILE
        }

    def _run_one_by_one(self, kind: Eviction, jobs: Sequence[Job]) -> None:
        for job in jobs:
            inputs = torch.tensor([job.position]), torch.tensor([job.held]), *job.arrays
            evict = self._compile(kind, self.functions[kind], inputs)
            torch._foreach_copy_(list(job.arrays), list(evict(*inputs)))

    def _run_in_batches(self, kind: Eviction, jobs: Sequence[Job]) -> None:
        """One job is too small to keep a GPU busy, or to pay for uncompiled calls on a CPU."""
        is_compiled = kind in self.worth_compiling
        size = self._batch_size(kind)
        evict: Evict = torch.vmap(self.functions[kind])
        for start in range(0, len(jobs), size):
            batch = list(jobs[start : start + size])
            if is_compiled:  # for one size, so the last job fills up the batch
                padded = batch + batch[-1:] * (size - len(batch))
                inputs = self._stack(padded)
                results = self._compile(kind, evict, inputs)(*inputs)
            else:
                results = evict(*self._stack(batch))
            for field, new in enumerate(results):
                old = [job.arrays[field] for job in batch]
                torch._foreach_copy_(old, new.unbind()[: len(batch)])

    def _batch_size(self, kind: Eviction) -> int:
        slots = SLOTS_IN_CPU_BATCH if self.device.type == "cpu" else SLOTS_IN_GPU_BATCH
        most = max(slots // (kind.heads * kind.slots), 1)
        if kind not in self.worth_compiling:
            return most
        # A row's groups are due together, so they are cut into equal batches.
        batches = math.ceil(self.groups[kind] / most)
        return math.ceil(self.groups[kind] / batches)

    def _stack(self, jobs: Sequence[Job]) -> list[Tensor]:
        """Return an eviction's inputs, each with a first dimension for the jobs."""
        positions = self._column([job.position for job in jobs])
        reserved = self._column([job.held for job in jobs])
        fields = zip(*(job.arrays for job in jobs), strict=True)
        return [positions, reserved, *map(torch.stack, fields)]

    def _column(self, numbers: Sequence[int]) -> Tensor:
        """Return [n, 1]. Neighbours are mostly equal, and filling needs no copy to a GPU."""
        full = functools.partial(torch.full, dtype=torch.int64, device=self.device.name)
        runs = [full((len(list(run)), 1), number) for number, run in itertools.groupby(numbers)]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _compile(self, kind: Eviction, evict: Evict, inputs: Sequence[Tensor]) -> Evict:
        with self.lock:
            if kind not in self.compiled:
                trace = make_fx(
                    lambda *x: evict(*x), tracing_mode="fake", _allow_non_fake_inputs=True
                )
                shapes = [tuple(x.shape) for x in inputs]
                with tracing():
                    graph = trace(*inputs)
                block = CompiledBlock(
                    graph, shapes, backend=self.backend, recurs=True, title="eviction"
                )
                self.compiled[kind] = block.run_block
            return self.compiled[kind]
