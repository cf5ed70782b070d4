"""The torch back end: the step graph, block by block through ``torch.compile``."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .. import passes
from ..cache.eviction import Eviction
from ..cache.layout import Layout
from ..policies import Policy
from .examples import example_step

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
        self.layout, self.policy, self.backend = layout, policy, backend
        self.graph = passes.update_in_place(passes.lower_nodes(passes.clone(gm)))
        self.names = [t.name for t in layout.tensors]
        self.variants: dict[object, Step] = {}
        self.lock = threading.Lock()

    def step(
        self, tokens: Tensor, seen: Tensor, count: Tensor, pick: Tensor, state: dict[str, Tensor]
    ) -> Tensor:
        inputs = [x.to(self.device) for x in (tokens, seen, count, pick)]
        return self._variant(*tokens.shape)(*inputs, *(state[name] for name in self.names))

    def evict(self, eviction: Eviction, seen: int, tensors: Sequence[Tensor]) -> None:
        results = eviction(self.policy, torch.full((1,), seen, device=self.device), *tensors)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)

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
            if (key := (rows == 1, tokens == 1)) not in self.variants:
                self.variants[key] = passes.split_blocks(self.graph, self._compile).forward
            return self.variants[key]

    def _compile(self, block: fx.GraphModule, shapes: Sequence[passes.Shape]) -> Callable[..., Any]:
        compiled = torch.compile(block.forward, backend=self.backend, fullgraph=True)
        fresh = True

        def run_block(*inputs: Tensor) -> Any:
            nonlocal fresh
            if fresh:
                inputs = tuple(map(_mark_dynamic, inputs, shapes))
            results, fresh = compiled(*inputs), False
            return results

        return run_block


def _mark_dynamic(tensor: Tensor, shape: passes.Shape) -> Tensor:
    for dim, size in enumerate(shape):
        if size is None and tensor.shape[dim] > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor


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
