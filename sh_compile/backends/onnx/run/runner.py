"""Runs an exported folder in ONNX Runtime, on a cache's state that stays where it is.

A *step* is one run of the model on some tokens of each row. An *eviction* frees cache slots, and is
a graph of its own. A *job* is one eviction to run, on one row of one group of heads. A *slot* holds
one token's key and value in one KV head. The *state* is the cache's arrays. The *engine* decides
which steps and evictions to run.
"""

import functools
import math
import threading
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ....files import PathLike
from ....layout import OptionalInputs, StepInputs, dtype_name
from ....layout.formats.folders import read_manifest
from ....layout.formats.onnx_manifest import HELD, OFFSETS, VECTORS, OnnxManifest
from ....memory import release_freed_memory
from ....report import Report
from ....runtime import Array, Device, Engine, Job, State, StepOutput, open_engine
from ...bindings import BindingMemo
from .buffers import NO_GRAPH, EvictionBinding, StepBinding, StepSession
from .sessions import CUDA_GRAPH, Provider, captures, open_session, without_capture

MOST_GRAPHS = 64  # past so many CUDA graphs, steps run uncaptured
ENOUGH_TOKENS = 128  # in one run; on a CPU, more are no faster


def open_folder(
    folder: PathLike,
    providers: list[Provider],
    device: Device,
    threads: int,
    modified: bool = False,
) -> tuple[Engine, Report]:
    """Check an exported folder, and open it. ``modified`` accepts graphs that have changed."""
    manifest = read_manifest(folder)
    if not isinstance(manifest, OnnxManifest):
        raise ValueError(f"{folder} is a saved model, not an export: open it with sh_compile.load")
    if modified:
        from .modified import as_modified  # which takes time to import

        manifest = as_modified(Path(folder), manifest)
    else:
        manifest.check_files(folder)
    runner = OnnxRunner(Path(folder), manifest, providers, device, threads)
    return open_engine(folder, manifest, runner)


class OnnxRunner:
    """Runs an export's steps and evictions on a cache's arrays, in place. The engine drives it."""

    first_tokens = 0  # nothing is compiled, so no tokens are run uncompiled to answer sooner
    is_sharded = False

    def __init__(
        self,
        folder: Path,
        manifest: OnnxManifest,
        providers: list[Provider],
        device: Device,
        threads: int,
    ) -> None:
        self.device = device
        self.threads = threads
        self.graph = manifest.step
        self.longest_step = manifest.step.max_tokens
        plain = without_capture(providers)
        self.captures = captures(providers[0])
        if self.captures and self.graph.varies:
            warnings.warn(
                f"{CUDA_GRAPH} is left off: no CUDA graph can hold experts or recurrent layers",
                stacklevel=2,
            )
            self.captures = False
            providers = plain
        self.session = open_session(folder / manifest.step.file, providers, threads)
        release_freed_memory()
        self.captured = dict[object, StepBinding]()
        self.thread = threading.get_ident()
        self.bindings = BindingMemo[StepBinding]()
        self.embeddings_bindings = BindingMemo[StepBinding]()

        # Eviction runs on another row each time, so it cannot be a CUDA graph.
        @functools.cache
        def opened(file: str, is_first: bool) -> ort.InferenceSession:
            return open_session(folder / file, plain, threads=1, runs_seldom=is_first)

        self.evictions: dict[tuple[int, bool], ort.InferenceSession] = {}
        for entry in manifest.evictions:
            self.evictions[entry.group, True] = opened(entry.first, is_first=True)
            self.evictions[entry.group, False] = opened(entry.later, is_first=False)
        optional = (session.get_overridable_initializers() for session in self.evictions.values())
        self.holds_slots = all(HELD in {spec.name for spec in specs} for specs in optional)
        self.takes_start = "start" in {spec.name for spec in self.graph.inputs}
        self.optional_io = manifest.load_optional_io()
        self.index = manifest.layout.load().index

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> StepOutput:
        if not self.takes_start and (inputs.start != inputs.seen).any():
            raise ValueError("in a folder without recall, every row starts at position 0")
        rows, tokens = inputs.tokens.shape
        at_once = math.ceil(ENOUGH_TOKENS / tokens)  # the rows that make enough tokens
        if tokens > 1 and rows > at_once and self.device.name == "cpu" and not self.graph.varies:
            return self._in_parts(inputs, state, at_once)
        # Drafts change the size at almost every step. A captured step's buffers must stay.
        reshape = None if self.captures else functools.partial(StepBinding.reshape, inputs=inputs)
        binding = self.bindings.get(inputs, state, lambda: self._bind(inputs, state), reshape)
        return binding.run(inputs, state)

    def embeddings_step(
        self, inputs: StepInputs[np.ndarray], state: State, extras: OptionalInputs[Array]
    ) -> StepOutput:
        optional_io = self.optional_io
        device = self.device
        given = dict(zip(optional_io.source_dims(), extras.source, strict=True))
        if optional_io.width:
            given[VECTORS] = device.array(extras.vectors.astype(np.float32))
        if optional_io.axes:
            given[OFFSETS] = device.array(extras.offsets)
        anew = functools.partial(self._new_binding, inputs, state)
        step = self.embeddings_bindings.get(inputs, state, anew)
        logits, features = step.run(inputs, state, given)
        picks, width = logits.shape
        results = device.empty((picks, width + optional_io.hidden), dtype_name(logits.dtype))
        results[:, :width] = logits
        results[:, width:] = step.hidden
        return StepOutput(results, features)

    def _in_parts(self, inputs: StepInputs[np.ndarray], state: State, at_once: int) -> StepOutput:
        """Run a few rows at a time, so that the scores' memory does not grow with the batch."""
        rows, tokens = inputs.tokens.shape
        spec = self.graph.outputs[0]
        logits = self.device.empty((len(inputs.pick), int(spec.shape[1])), spec.dtype)
        features = None
        if self.index is not None:
            shape = rows * tokens, self.index.num_features, self.index.width
            features = self.device.zeros(shape, "float32")
        for first in range(0, rows, at_once):
            some = slice(first, first + at_once)
            pick = inputs.pick - first * tokens
            logit_rows = np.flatnonzero((pick >= 0) & (pick < at_once * tokens))
            if len(logit_rows) or inputs.count[some].any():
                picked = pick[logit_rows] if len(logit_rows) else np.zeros(1, np.int64)
                part = StepInputs(*(x[some] for x in inputs))._replace(pick=picked)
                views = State((name, x[some]) for name, x in state.items())
                output = self._new_binding(part, views).run(part, views)
                logits[logit_rows] = output.logits[: len(logit_rows)]
                if features is not None:
                    features[first * tokens : (first + at_once) * tokens] = output.features
        return StepOutput(logits, features)

    def can_verify_drafts(self, rows: int, with_extras: bool) -> bool:
        """Not where decode is a CUDA graph's replay: a draft's step would launch every kernel."""
        return not self.captures

    def running(self) -> AbstractContextManager[object]:
        """Keep torch to one thread: its others would go on spinning while ONNX Runtime works."""
        if self.captures and threading.get_ident() != self.thread:
            raise ValueError(f"with {CUDA_GRAPH}, only the thread that loaded a model may run it")
        return self.device.one_thread()

    def _bind(self, inputs: StepInputs[np.ndarray], state: State) -> StepBinding:
        """Bind a step's buffers. With ``enable_cuda_graph``, capture a decode step.

        A CUDA graph is never freed, and serves any cache at the same addresses.
        """
        if not self.captures or inputs.tokens.shape[1] > 1:
            return self._new_binding(inputs, state)
        place = tuple((self.device.address(x), x.shape) for x in state.values())
        if place not in self.captured and len(self.captured) < MOST_GRAPHS:
            self.captured[place] = self._new_binding(inputs, state, len(self.captured))
        return self.captured.get(place) or self._new_binding(inputs, state)

    def _new_binding(
        self, inputs: StepInputs[np.ndarray], state: State, graph_id: int = NO_GRAPH
    ) -> StepBinding:
        step = StepSession(self.session, self.graph, self.device, self.optional_io.hidden)
        return StepBinding(step, inputs, state, graph_id if self.captures else None)

    def evict(self, jobs: Sequence[Job]) -> None:
        # One eviction is too small to share among threads, so each takes whole ones from a queue.
        workers = min(self.threads, len(jobs)) if self.device.name == "cpu" else 1
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(self._evict, [iter(jobs)] * workers))
        if any(job.first for job in jobs):  # which compares all keys, and takes the most memory
            release_freed_memory()

    def _evict(self, jobs: Iterable[Job]) -> None:
        binding = None
        with self.device.one_thread():
            for job in jobs:
                session = self.evictions[job.group, job.first]
                if binding is None or binding.session is not session:
                    binding = EvictionBinding(session, job, self.device, self.holds_slots)
                binding.run(job)
