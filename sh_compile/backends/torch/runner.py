"""The torch back end's runner. It compiles the step graph for each kind of step as that comes.

A *step* is one run of the model on some tokens of each row: many in prefill, and one in decode.
The graph is cut into *blocks*, so that code which the layers share is compiled once. An *eviction*
frees cache slots, and is a graph of its own.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx

from ...kernels import evict_by_kernel
from ...layout import Layout, OptionalInputs, OptionalIO, StepInputs
from ...ops.matmul import MatmulVariant
from ...passes import (
    ALL_REDUCE,
    facts,
    find,
    pipeline,
    projection_weights,
    worth_compiling,
)
from ...policies import Policy
from ...policies.eviction import Eviction, eviction_kinds
from ...runtime import Array, State, StepOutput
from .blocks import CompiledBlock
from .cuda_graphs import StepFunction, StepGraphs
from .device import TorchDevice
from .evictor import Evict, Evictor
from .inductor import check_compiler
from .kernels import load_kernels, uses_cpp_kernels, uses_kernels
from .tuning import MANY_ROWS, cached_variant
from .uploads import upload

Step = Callable[..., Any]

# A short first prompt is prefilled sooner than Inductor compiles, so these tokens do not wait.
FIRST_TOKENS = 256
# With more tokens, a GPU takes longer for a step than the CPU takes to launch its kernels.
MOST_CAPTURED_TOKENS = 512


def check_backend(backend: object) -> None:
    """Raise unless this is "eager" or the name of a torch.compile back end."""
    if backend not in ("eager", "inductor") and backend not in torch.compiler.list_backends(()):
        raise ValueError(
            f"unknown backend {backend!r}: give 'inductor', 'eager' or another name from "
            "torch.compiler.list_backends()"
        )


class TorchRunner:
    """Runs steps and evictions on a cache's tensors, in place. The engine drives it."""

    holds_slots = True
    optional_io = OptionalIO()
    embeddings_runner: Callable[[], "TorchRunner"]

    def __init__(
        self,
        graph: fx.GraphModule,
        evictions: Mapping[Eviction, Evict],
        layout: Layout,
        backend: str,
    ) -> None:
        """Take a lowered step graph, which may be split into blocks already."""
        self.device = TorchDevice(facts(graph).device)
        self.longest_step = layout.longest_step
        self.graph = graph
        self.layout = layout
        self.backend = backend
        self.names = [t.name for t in layout.tensors]
        self.variants: dict[object, Step] = {}
        self.evict = Evictor(layout, evictions, backend, self.device)
        self.lock = threading.Lock()
        self.is_sharded = bool(find(graph, ALL_REDUCE))
        self.cuda_graphs: StepGraphs | None = None
        # A captured collective would not notice that another rank has died.
        if self.device.type == "cuda" and backend == "inductor" and not self.is_sharded:
            weights = [*graph.parameters(), *graph.buffers()]
            self.cuda_graphs = StepGraphs(facts(graph).device, weights)
        self.has_quantized_weights = any(x.dtype == torch.uint8 for x in graph.buffers())
        self.matmul_variant = functools.cache(self._matmul_variant)
        blocks = [block.graph for block in facts(graph).blocks]
        self.uncompiled: Step = functools.partial(graph, blocks) if blocks else graph
        self.first_tokens = FIRST_TOKENS if backend == "inductor" else 0

    @classmethod
    def of(cls, gm: fx.GraphModule, layout: Layout, policy: Policy, backend: str) -> Self:
        """Lower a step graph that has a cache. Its embeddings step waits until it is needed."""
        runner = cls._lowered(gm, layout, policy, backend)
        optional_io = facts(gm).optional_io
        runner.optional_io = optional_io
        runner.embeddings_runner = functools.cache(
            lambda: cls._lowered(pipeline.widen(gm, optional_io), layout, policy, backend)
        )
        return runner

    @classmethod
    def _lowered(cls, gm: fx.GraphModule, layout: Layout, policy: Policy, backend: str) -> Self:
        kinds = eviction_kinds(layout).values()
        evictions: dict[Eviction, Evict] = {
            kind: functools.partial(_with_constants_on(kind, facts(gm).device), policy)
            for kind in kinds
        }
        if uses_kernels(backend, facts(gm).device):
            gm = pipeline.use_kernels(gm, layout)
        if uses_cpp_kernels(backend, facts(gm).device):
            evictions = {k: functools.partial(evict_by_kernel, f) for k, f in evictions.items()}
        return cls(pipeline.lower_for_torch(gm), evictions, layout, backend)

    def eager(self) -> "TorchRunner":
        """Return a runner that runs the same graphs uncompiled."""
        runner = TorchRunner(self.graph, self.evict.functions, self.layout, "eager")
        runner.optional_io = self.optional_io
        runner.embeddings_runner = functools.cache(lambda: self.embeddings_runner().eager())
        return runner

    @functools.cached_property
    def split(self) -> fx.GraphModule:
        return pipeline.split(self.graph, self.layout)

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> StepOutput:
        """Run a step on token ids, and return the logits that ``inputs.pick`` asks for."""
        variant = self._variant(*inputs.tokens.shape)

        def step(uploaded: Sequence[Tensor], resident: Sequence[Tensor]) -> Sequence[Tensor]:
            return _as_results(variant(*uploaded, *resident))

        tensors = [state[name] for name in self.names]
        return self._run(step, inputs, tensors)

    def embeddings_step(
        self, inputs: StepInputs[np.ndarray], state: State, extras: OptionalInputs[Array]
    ) -> StepOutput:
        """Run a step that also takes input embeddings, position offsets or an encoder's KV."""
        runner = self.embeddings_runner()
        variant = runner._variant(*inputs.tokens.shape)
        tensors = [state[name] for name in self.names]

        def step(uploaded: Sequence[Tensor], resident: Sequence[Tensor]) -> Sequence[Tensor]:
            *step_inputs, embeddings, offsets = uploaded
            encoder_kv = resident[len(tensors) :]
            return _as_results(variant(*step_inputs, *tensors, embeddings, offsets, *encoder_kv))

        arrays = [*inputs, extras.vectors, extras.offsets]
        return runner._run(step, arrays, [*tensors, *extras.source])

    def can_verify_drafts(self, rows: int, with_extras: bool) -> bool:
        """Not where decode is a CUDA graph's replay: a draft's step would launch every kernel."""
        runner = self.embeddings_runner() if with_extras else self
        return runner.cuda_graphs is None and runner._has_all_code_for(rows)

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _run(
        self, step: StepFunction, arrays: Sequence[np.ndarray], resident: Sequence[Tensor]
    ) -> StepOutput:
        """Upload the arrays, and run the step on them and on tensors that are on the device.

        The first array holds the tokens: [rows, tokens].
        """
        graphs = self.cuda_graphs
        if graphs is not None:
            rows, tokens = arrays[0].shape
            if tokens == 1 or (self._is_chunk(rows, tokens) and graphs.recurs(arrays, resident)):
                return StepOutput(*graphs.run(step, arrays, resident))
        return StepOutput(*step(upload(arrays, facts(self.graph).device), resident))

    def _is_chunk(self, rows: int, tokens: int) -> bool:
        """Tell whether a prefill step is compiled, and of the size that a long prompt repeats."""
        is_compiled = self.first_tokens < 0
        return is_compiled and tokens == self.layout.chunk and rows * tokens <= MOST_CAPTURED_TOKENS

    def _variant(self, rows: int, tokens: int) -> Step:
        """Return the code for a step of this size.

        torch.compile takes a size of 1 for a constant, so each such case is compiled apart.
        """
        if self.backend == "eager":
            return self.uncompiled
        with self.lock:
            if tokens > 1:
                self.first_tokens -= rows * tokens
            if tokens > 1 and self.first_tokens >= 0:
                self._prepare(with_kernels=self.has_quantized_weights)
                return self.uncompiled
            # Matmul variants are timed at the next power of two of a decode step's rows. All
            # prompts share one choice, or a new length could mean compiling again.
            timed_at = min(1 << (rows - 1).bit_length(), MANY_ROWS) if tokens == 1 else MANY_ROWS
            variant = self.matmul_variant(timed_at)
            key = rows == 1, tokens == 1, variant
            if key not in self.variants:
                self._prepare(with_kernels=True)
                compiled = list(self._compile(variant, decodes=tokens == 1))
                self.variants[key] = functools.partial(self.split.forward, compiled)
            return self.variants[key]

    def _has_all_code_for(self, rows: int) -> bool:
        """Whether steps of so many rows have been compiled, both of one token and of several."""
        with self.lock:
            compiled = {key[:2] for key in self.variants if isinstance(key, tuple)}
        return self.backend == "eager" or compiled >= {(rows == 1, True), (rows == 1, False)}

    def _prepare(self, with_kernels: bool) -> None:
        """Check that there is a compiler, and with ``with_kernels`` load the C++ kernels.

        The first, uncompiled tokens wait for the kernels' build only where ATen is far slower.
        """
        check_compiler(self.backend, self.device)
        if with_kernels and uses_cpp_kernels(self.backend, facts(self.graph).device):
            load_kernels()

    def _matmul_variant(self, rows: int) -> MatmulVariant | None:
        """Choose how to multiply so many rows by the weights, or None to leave the graph as it is.

        A sharded model gets None: ranks that chose differently would round differently, and could
        sample other tokens.
        """
        weights = projection_weights(self.split)  # first, as the kernels may still be being built
        self._prepare(with_kernels=True)
        return None if self.is_sharded else cached_variant(weights, rows)

    def _compile(self, variant: MatmulVariant | None, decodes: bool) -> Iterator[Step]:
        worth = worth_compiling(self.split)
        recurs = decodes or self.cuda_graphs is None  # in which case drafts are verified
        for number, block in enumerate(facts(self.split).blocks):
            graph = pipeline.with_matmul_variant(block, variant)
            if number not in worth:
                yield graph.forward
                continue
            title = (
                f"{'decode' if decodes else 'prefill'}, {worth.index(number) + 1} of {len(worth)}"
            )
            yield CompiledBlock(
                graph, block.shapes, backend=self.backend, recurs=recurs, title=title
            ).run_block


def _as_results(returned: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """A step graph returns its logits alone, or with the features for recall's index."""
    return [returned] if isinstance(returned, Tensor) else returned


def _with_constants_on(kind: Eviction, device: torch.device) -> Eviction:
    """Move an eviction's constants to the device once, or each call would wait for their copy."""
    return kind if kind.basis is None else replace(kind, basis=kind.basis.to(device))
