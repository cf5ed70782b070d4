"""The torch back end: the step graph, block by block through ``torch.compile``."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, fx

from .. import passes
from ..cache.eviction import Job
from ..cache.layout import Layout
from ..cache.state import State
from ..ops.experts import EXPERT_LINEAR
from ..policies import Policy
from .blocks import CompiledBlock
from .bound import Latest
from .cuda_graphs import CapturedStep
from .evictor import Evictor
from .examples import example_step
from .tuning import MANY_ROWS, choose_arrangement

Step = Callable[..., Tensor]


def check_backend(backend: object) -> None:
    if backend not in ("eager", "inductor") and backend not in torch.compiler.list_backends(()):
        raise ValueError(
            f"unknown backend {backend!r}: give 'inductor', 'eager' or another name from "
            "torch.compiler.list_backends()"
        )


class TorchRunner:
    def __init__(self, gm: fx.GraphModule, layout: Layout, policy: Policy, backend: str) -> None:
        self.device: torch.device = gm.meta["device"]
        self.longest_step = layout.longest_step
        self.layout, self.backend = layout, backend
        self.graph = passes.update_in_place(passes.lower_nodes(passes.clone(gm)))
        self.names = [t.name for t in layout.tensors]
        self.variants: dict[object, Step] = {}
        self.evictor = Evictor(layout, policy, backend, self.device)
        self.lock = threading.Lock()
        self.captured = Latest[CapturedStep]()
        # Experts are grouped on the host, and a scan's cell is not compiled.
        scans = any(node.op == "call_module" for node in gm.graph.nodes)
        sharded = passes.find(gm, passes.ALL_REDUCE)
        plain = not (scans or sharded or passes.find(gm, EXPERT_LINEAR))
        self.captures = self.device.type == "cuda" and backend == "inductor" and plain
        # Ranks that chose differently would round differently, and could sample other tokens.
        weights = [] if sharded else passes.projection_weights(gm)
        self.arrangement = functools.cache(functools.partial(choose_arrangement, weights))

    def step(
        self, tokens: Tensor, seen: Tensor, count: Tensor, pick: Tensor, state: State
    ) -> Tensor:
        inputs, tensors = (tokens, seen, count, pick), [state[name] for name in self.names]
        step = self._variant(*tokens.shape)
        if self.captures and tokens.shape[1] == 1:
            capture = functools.partial(CapturedStep, step, inputs, tensors)
            return self.captured.get(inputs, state, capture)(inputs)
        return step(*(x.to(self.device, non_blocking=True) for x in inputs), *tensors)

    def evict(self, jobs: Sequence[Job]) -> None:
        self.evictor(jobs)

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _variant(self, rows: int, tokens: int) -> Step:
        """torch.compile takes a size of 1 for a constant, so there is a graph for each case."""
        if self.backend == "eager":
            return self.graph
        with self.lock:
            if not self.variants:
                _check_compiler(self.backend, self.device)
                sizes = [(2, 2, 4), (3, 3, 5)]
                examples = [example_step(self.layout, self.device, *size) for size in sizes]
                passes.trace_shapes(self.graph, examples)
            # One choice serves all prompts, or a new length could mean compiling again.
            timed_at = min(1 << (rows - 1).bit_length(), MANY_ROWS) if tokens == 1 else MANY_ROWS
            way = self.arrangement(timed_at)
            if (key := (rows == 1, tokens == 1, way)) not in self.variants:
                graph = passes.clone(self.graph)
                graph = graph if way is None else passes.arrange_products(graph, way)
                compile_block = functools.partial(self._compile, tokens == 1)
                self.variants[key] = passes.split_blocks(graph, compile_block).forward
            return self.variants[key]

    def _compile(
        self, decodes: bool, block: fx.GraphModule, shapes: Sequence[passes.Shape]
    ) -> Step:
        return CompiledBlock(block, shapes, self.backend, recurs=decodes).run_block


def _check_compiler(backend: str, device: torch.device) -> None:
    if backend != "inductor" or device.type != "cpu":
        return
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError) as error:
        raise RuntimeError(
            "torch.compile needs a C++ compiler, and none was found. Install g++ or clang++, or "
            'run the graph uncompiled with backend="eager" (--backend eager).'
        ) from error
