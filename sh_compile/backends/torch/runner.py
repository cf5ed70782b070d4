"""Runs the step graph, and compiles it for each kind of step when that first comes."""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, fx

from ...layout import Layout, StepInputs
from ...ops.experts import EXPERT_LINEAR
from ...passes import ALL_REDUCE, Shape, facts, find, pipeline, projection_weights
from ...policies import Policy
from ...runtime import BindingMemo, State
from .blocks import CompiledBlock
from .cuda_graphs import CapturedStep
from .device import TorchDevice
from .evictor import Evictor
from .tuning import MANY_ROWS, choose_arrangement

Step = Callable[..., Tensor]


def check_backend(backend: object) -> None:
    if backend not in ("eager", "inductor") and backend not in torch.compiler.list_backends(()):
        raise ValueError(
            f"unknown backend {backend!r}: give 'inductor', 'eager' or another name from "
            "torch.compiler.list_backends()"
        )


class TorchRunner:
    holds_slots = True

    def __init__(self, gm: fx.GraphModule, layout: Layout, policy: Policy, backend: str) -> None:
        self.device = TorchDevice(facts(gm).device)
        self.longest_step = layout.longest_step
        self.layout, self.backend = layout, backend
        self.graph = pipeline.lower_for_torch(gm)
        self.names = [t.name for t in layout.tensors]
        self.variants: dict[object, Step] = {}
        self.evict = Evictor(layout, policy, backend, self.device)
        self.lock = threading.Lock()
        self.captured = BindingMemo[CapturedStep]()
        # Experts are grouped on the host, and a scan's cell is not compiled.
        scans = gm.graph.find_nodes(op="call_module")
        sharded = find(gm, ALL_REDUCE)
        plain = not (scans or sharded or find(gm, EXPERT_LINEAR))
        self.captures = self.device.type == "cuda" and backend == "inductor" and plain
        # Ranks that chose differently would round differently, and could sample other tokens.
        weights = [] if sharded else projection_weights(gm)
        self.arrangement = functools.cache(functools.partial(choose_arrangement, weights))

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> Tensor:
        given, tensors = list(map(torch.as_tensor, inputs)), [state[name] for name in self.names]
        rows, tokens = inputs.tokens.shape
        step = self._variant(rows, tokens)
        if self.captures and tokens == 1:
            capture = functools.partial(CapturedStep, step, given, tensors)
            return self.captured.get(inputs, state, capture)(given)
        return step(*(x.to(self.device.name, non_blocking=True) for x in given), *tensors)

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _variant(self, rows: int, tokens: int) -> Step:
        """torch.compile takes a size of 1 for a constant, so there is a graph for each case."""
        if self.backend == "eager":
            return self.graph
        with self.lock:
            # One choice serves all prompts, or a new length could mean compiling again.
            timed_at = min(1 << (rows - 1).bit_length(), MANY_ROWS) if tokens == 1 else MANY_ROWS
            way = self.arrangement(timed_at)
            if (key := (rows == 1, tokens == 1, way)) not in self.variants:
                _check_compiler(self.backend, self.device)
                compile_block = functools.partial(self._compile, tokens == 1)
                graph = pipeline.compile_blocks(self.graph, way, self.layout, compile_block)
                self.variants[key] = graph.forward
            return self.variants[key]

    def _compile(self, decodes: bool, block: fx.GraphModule, shapes: Sequence[Shape]) -> Step:
        return CompiledBlock(block, shapes, self.backend, recurs=decodes).run_block


def _check_compiler(backend: str, device: TorchDevice) -> None:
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
