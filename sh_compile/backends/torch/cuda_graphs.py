"""Runs each decode step, and the steps of a long prompt, as one replay of a CUDA graph.

A graph repeats its kernels on fixed addresses. So it is filed under the addresses and shapes of the
cache's tensors (the *state*), and serves whichever cache lies exactly there: the same cache after
other caches have run, a server's batch when it has that size again, or a new cache in an old one's
memory. A graph keeps no cache alive, and is replayed only on memory that the caller has just given.
"""

import contextlib
import gc
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import first_line
from .uploads import InputBuffer

MOST_GRAPHS = 128  # beyond them, the one that was used longest ago is dropped
RECURRING = 5  # a step that may never come again is captured once it has come so often
MOST_SPARE_BYTES = 2**30  # in the graphs' pool, beyond what the largest step added to it

# torch allows one capture at a time in a process, and waiting for the whole device breaks it. So
# whatever may compile or autotune for a GPU holds this lock too.
CAPTURE_LOCK = threading.RLock()

# From the inputs and the state to the results: the logits, and perhaps some small tensors.
StepFunction = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class CapturedStep(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: InputBuffer
    results: list[Tensor]


class StepGraphs:
    """The CUDA graphs of one model's steps.

    They share one pool for their activations and one buffer for their logits, so only one may run
    at a time. Threads take turns to enqueue theirs.
    """

    def __init__(self, device: torch.device, weights: Sequence[Tensor]) -> None:
        self.device = device
        self.weights = weights
        self.captured = OrderedDict[object, CapturedStep | None]()  # None if the capture failed
        self._recent = deque[object](maxlen=MOST_GRAPHS)  # the steps that `recurs` was asked about
        self._lock = threading.Lock()
        self._weight_addresses = [x.data_ptr() for x in weights]
        self._pool = _Pool()
        self._logits = torch.empty(0, device=device)
        self._capture_stream = torch.cuda.Stream(device)
        self._last_stream = torch.cuda.current_stream(device)

    def run(
        self, step: StepFunction, inputs: Sequence[np.ndarray], state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Return ``step(inputs, state)``. It must do the same work for all inputs of one shape."""
        key = _key_of(inputs, state)
        with self._lock:
            self._follow_last_stream()
            self._drop_all_if_weights_moved()
            if key not in self.captured:
                return self._run_and_capture(key, step, inputs, state)
            self.captured.move_to_end(key)
            captured = self.captured[key]
            if captured is None:
                return step(self._uploaded(inputs).tensors, state)
            captured.inputs.upload(inputs)
            captured.graph.replay()
            return [x.clone() for x in captured.results]

    def recurs(self, inputs: Sequence[np.ndarray], state: Sequence[Tensor]) -> bool:
        """Count a step, and tell whether it has come often enough to be worth a capture."""
        key = _key_of(inputs, state)
        with self._lock:
            if key in self.captured:
                return True
            self._recent.append(key)
            return self._recent.count(key) >= RECURRING

    def _follow_last_stream(self) -> None:
        """If the caller's stream has changed, make it wait for the last: buffers are shared."""
        stream = torch.cuda.current_stream(self.device)
        if stream != self._last_stream:
            stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def _drop_all_if_weights_moved(self) -> None:
        """Drop the graphs if a weight has moved, as by an assignment to a parameter's ``.data``."""
        addresses = [x.data_ptr() for x in self.weights]
        if addresses != self._weight_addresses:
            self._weight_addresses = addresses
            self._drop_all()

    def _drop_all(self) -> None:
        with CAPTURE_LOCK:
            self.captured.clear()
            self._pool = _Pool()
            torch.cuda.empty_cache()  # or the old pool would stay reserved

    def _uploaded(self, inputs: Sequence[np.ndarray]) -> InputBuffer:
        buffer = InputBuffer(inputs, self.device)
        buffer.upload(inputs)
        return buffer

    def _run_and_capture(
        self, key: object, step: StepFunction, inputs: Sequence[np.ndarray], state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Run the step uncaptured, which compiles and autotunes it, and then capture it.

        The capture only records kernels, so the cache is updated once.
        """
        if self._pool.spare_bytes > MOST_SPARE_BYTES:
            self._drop_all()
        with CAPTURE_LOCK, self._on_capture_stream():
            buffer = self._uploaded(inputs)
            logits, *others = step(buffer.tensors, state)
            outputs = [self._room_for(logits), *map(torch.empty_like, others)]

            def step_into_outputs() -> None:
                for output, result in zip(outputs, step(buffer.tensors, state), strict=True):
                    output.copy_(result)

            graph = self._capture(step_into_outputs)
            self.captured[key] = None if graph is None else CapturedStep(graph, buffer, outputs)
            if len(self.captured) > MOST_GRAPHS:
                self.captured.popitem(last=False)
        return [x.clone() for x in (logits, *others)]  # into memory of the caller's stream

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        self._capture_stream.wait_stream(self._last_stream)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self._capture_stream):
                yield
        finally:
            self._last_stream.wait_stream(self._capture_stream)

    def _room_for(self, logits: Tensor) -> Tensor:
        """Return room for ``logits`` in the shared buffer. Older graphs keep an outgrown one."""
        if len(self._logits) < logits.numel():
            self._logits = logits.new_empty(2 * logits.numel())
        return self._logits[: logits.numel()].view(logits.shape)

    def _capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph | None:
        # Code that does not know our lock can break a capture from another thread, so try twice.
        for _ in range(2):
            try:
                return self._pool.capture(work)
            except RuntimeError as error:
                reason = first_line(error)
                self._pool.abandon()
                self._pool = _Pool()
        # Until a capture has ended well, torch's generator refuses to draw random numbers.
        _Pool().capture(lambda: torch.zeros(1, device=self.device))
        warnings.warn(
            f"a step could not be captured as a CUDA graph, so it is slower: {reason}",
            stacklevel=2,
        )
        return None


def _key_of(inputs: Sequence[np.ndarray], state: Sequence[Tensor]) -> object:
    return tuple(x.shape for x in inputs), tuple((x.data_ptr(), x.shape, x.stride()) for x in state)


class _Pool:
    """The memory in which graphs keep their activations. It grows, and never shrinks."""

    def __init__(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._newest: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self._total_bytes = 0
        self._largest_bytes = 0

    @property
    def spare_bytes(self) -> int:
        """The bytes that all steps but the largest have added. A larger step cannot reuse them."""
        return self._total_bytes - self._largest_bytes

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record ``work`` on the current stream.

        ``torch.cuda.graph`` would first wait for the device and empty the allocator's cache.
        """
        graph = torch.cuda.CUDAGraph()
        reserved = torch.cuda.memory_reserved()
        with _no_collection():
            graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        added = max(torch.cuda.memory_reserved() - reserved, 0)
        self._total_bytes += added
        self._largest_bytes = max(self._largest_bytes, added)
        self._newest = graph
        return graph

    def abandon(self) -> None:
        """Stop routing allocations to this pool. An older torch goes on after a failed capture."""
        with contextlib.suppress(RuntimeError):  # if torch has done it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._handle)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which must not destroy another graph during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
