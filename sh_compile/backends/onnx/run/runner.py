"""Runs an exported folder in ONNX Runtime, on state that stays where it is."""

import functools
import threading
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ....files import PathLike
from ....layout import HIDDEN, LOGITS, OptionalInputs, StepInputs, dtype_name, output_name
from ....layout.formats.folders import read_manifest
from ....layout.formats.onnx_manifest import HELD, OFFSETS, VECTORS, OnnxManifest
from ....memory import release_freed_memory
from ....report import Report
from ....runtime import Array, Device, Engine, Job, State, open_engine
from ...bindings import BindingMemo
from .sessions import CUDA_GRAPH, Provider, bind, open_session, without_capture

NO_GRAPH, MOST_GRAPHS = -1, 64  # past so many CUDA graphs, steps run uncaptured
ENOUGH_TOKENS = 128  # in one run; on a CPU, more are no faster


def open_folder(
    folder: PathLike,
    providers: list[Provider],
    device: Device,
    threads: int,
    modified: bool = False,
) -> tuple[Engine, Report]:
    if not isinstance(manifest := read_manifest(folder), OnnxManifest):
        raise ValueError(f"{folder} is a saved model, not an export: open it with sh_compile.load")
    if modified:
        from .modified import as_modified  # which takes time to import

        manifest = as_modified(Path(folder), manifest)
    else:
        manifest.check_files(folder)
    runner = OnnxRunner(Path(folder), manifest, providers, device, threads)
    return open_engine(folder, manifest, runner)


class OnnxRunner:
    first_tokens = 0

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
        self.captures = str(providers[0][1].get(CUDA_GRAPH, 0)).lower() in ("1", "true")
        if self.captures and self.graph.varies:
            warnings.warn(
                f"{CUDA_GRAPH} is left off: no CUDA graph can hold experts or recurrent layers",
                stacklevel=2,
            )
            self.captures = False
            providers = plain
        self.session = open_session(folder / manifest.step.file, providers, threads)
        release_freed_memory()
        self.captured = dict[object, _StepBinding]()
        self.thread = threading.get_ident()
        self.bindings = BindingMemo[_StepBinding]()
        self.embeddings_bindings = BindingMemo[_StepBinding]()

        # Eviction runs on another row each time, so it cannot be a CUDA graph.
        opened = functools.cache(lambda file: open_session(folder / file, plain, 1))
        self.evictions = {(entry.group, True): opened(entry.first) for entry in manifest.evictions}
        self.evictions |= {(e.group, False): opened(e.later) for e in manifest.evictions}
        optional = (session.get_overridable_initializers() for session in self.evictions.values())
        self.holds_slots = all(HELD in {spec.name for spec in specs} for specs in optional)
        self.takes_start = "start" in {spec.name for spec in self.graph.inputs}
        self.optional_io = manifest.load_optional_io()

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> Array:
        if not self.takes_start and (inputs.start != inputs.seen).any():
            raise ValueError("in a folder without recall, every row starts at position 0")
        rows, tokens = inputs.tokens.shape
        at_once = -(-ENOUGH_TOKENS // tokens)
        if tokens > 1 and rows > at_once and self.device.name == "cpu" and not self.graph.varies:
            return self._in_parts(inputs, state, at_once)
        binding = self.bindings.get(inputs, state, lambda: self._bind(inputs, state))
        return binding.run(inputs, state)

    def embeddings_step(
        self, inputs: StepInputs[np.ndarray], state: State, extras: OptionalInputs[Array]
    ) -> Array:
        optional_io = self.optional_io
        device = self.device
        given = dict(zip(optional_io.source_dims(), extras.source, strict=True))
        given |= (
            {VECTORS: device.array(extras.vectors.astype(np.float32))} if optional_io.width else {}
        )
        given |= {OFFSETS: device.array(extras.offsets)} if optional_io.axes else {}
        anew = functools.partial(_StepBinding, self, inputs, state, NO_GRAPH)
        step = self.embeddings_bindings.get(inputs, state, anew)
        for name, array in given.items():
            bind(step.binding.bind_input, name, array, device)
        logits = step.run(inputs, state)
        picks, width = logits.shape
        results = device.empty((picks, width + optional_io.hidden), dtype_name(logits.dtype))
        results[:, :width] = logits
        results[:, width:] = step.hidden
        return results

    def _in_parts(self, inputs: StepInputs[np.ndarray], state: State, at_once: int) -> Array:
        """Run a few rows at a time, so that the scores' memory does not grow with the batch."""
        rows, tokens = inputs.tokens.shape
        spec = self.graph.outputs[0]
        logits = self.device.empty((len(inputs.pick), int(spec.shape[1])), spec.dtype)
        for first in range(0, rows, at_once):
            some = slice(first, first + at_once)
            pick = inputs.pick - first * tokens
            own = np.flatnonzero((pick >= 0) & (pick < at_once * tokens))
            if len(own) or inputs.count[some].any():
                picked = pick[own] if len(own) else np.zeros(1, np.int64)
                part = StepInputs(*(x[some] for x in inputs))._replace(pick=picked)
                views = State((name, x[some]) for name, x in state.items())
                logits[own] = _StepBinding(self, part, views, NO_GRAPH).run(part, views)[: len(own)]
        return logits

    def running(self) -> AbstractContextManager[object]:
        """Keep torch to one thread: its others would go on spinning while ONNX Runtime works."""
        if self.captures and threading.get_ident() != self.thread:
            raise ValueError(f"with {CUDA_GRAPH}, only the thread that loaded a model may run it")
        return self.device.one_thread()

    def _bind(self, inputs: StepInputs[np.ndarray], state: State) -> "_StepBinding":
        """A session keeps every graph that it captures, so one serves all caches in its place."""
        if not self.captures or inputs.tokens.shape[1] > 1:
            return _StepBinding(self, inputs, state, NO_GRAPH)
        place = tuple((self.device.address(x), x.shape) for x in state.values())
        if place not in self.captured and len(self.captured) < MOST_GRAPHS:
            self.captured[place] = _StepBinding(self, inputs, state, len(self.captured))
        return self.captured.get(place) or _StepBinding(self, inputs, state, NO_GRAPH)

    def evict(self, jobs: Sequence[Job]) -> None:
        # One eviction is too small to share among threads, so each takes whole ones from a queue.
        workers = min(self.threads, len(jobs)) if self.device.name == "cpu" else 1
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(self._evict, [iter(jobs)] * workers))

    def _evict(self, jobs: Iterable[Job]) -> None:
        binding = None
        with self.device.one_thread():
            for job in jobs:
                session = self.evictions[job.group, job.first]
                if binding is None or binding.session is not session:
                    binding = _EvictionBinding(session, job, self)
                binding.run(job)


class _EvictionBinding:
    """The buffers for the results of one kind of eviction, which jobs of that kind share."""

    def __init__(self, session: ort.InferenceSession, like: Job, runner: OnnxRunner) -> None:
        self.session = session
        self.binding = session.io_binding()
        self.device = runner.device
        self.holds_slots = runner.holds_slots
        device = runner.device
        self.inputs = [spec.name for spec in session.get_inputs()]  # the position, then the state
        self.results = [device.empty(x.shape, dtype_name(x.dtype)) for x in like.arrays]
        for spec, result in zip(session.get_outputs(), self.results, strict=True):
            bind(self.binding.bind_output, spec.name, result, device)

    def run(self, job: Job) -> None:
        position, held = self.device.array(np.array([[job.position], [job.held]], np.int64))
        if self.holds_slots:
            bind(self.binding.bind_input, HELD, held, self.device)
        for name, array in zip(self.inputs, [position, *job.arrays], strict=True):
            bind(self.binding.bind_input, name, array, self.device)
        self.device.wait()  # ONNX Runtime works on a stream of its own
        self.session.run_with_iobinding(self.binding)
        for array, result in zip(job.arrays, self.results, strict=True):
            array[...] = result


class _StepBinding:
    """The buffers of a step with given shapes and state. Decode uses one for many steps."""

    def __init__(
        self, runner: OnnxRunner, inputs: StepInputs[np.ndarray], state: State, graph_id: int
    ) -> None:
        graph = runner.graph
        device = runner.device
        self.session = runner.session
        self.device = device
        self.binding = self.session.io_binding()
        self.options = None
        self.inputs = StepInputs(*(device.array(np.zeros_like(x)) for x in inputs))
        logits = graph.outputs[0]
        self.logits = device.empty((len(inputs.pick), int(logits.shape[1])), logits.dtype)
        self.hidden = device.empty((len(inputs.pick), runner.optional_io.hidden), logits.dtype)
        written = {spec.name for spec in graph.outputs}
        apart = (n for n in state if output_name(n) in written and n not in graph.in_place)
        self.apart = {name: device.array(state[name]) for name in apart}
        buffers = self.inputs._asdict() | state | {LOGITS: self.logits, HIDDEN: self.hidden}
        buffers |= {output_name(name): x for name, x in (state | self.apart).items()}
        for spec in (spec for spec in graph.inputs if spec.name in buffers):  # all but a source
            bind(self.binding.bind_input, spec.name, buffers[spec.name], device)
        for spec in graph.outputs:
            bind(self.binding.bind_output, spec.name, buffers[spec.name], device)

        if runner.captures:
            self.options = ort.RunOptions()
            self.options.add_run_config_entry("gpu_graph_id", str(graph_id))
            if (
                graph_id != NO_GRAPH
            ):  # capturing runs the step several times, so do it on padding alone
                self._run()

    def run(self, inputs: StepInputs[np.ndarray], state: State) -> Array:
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer[...] = self.device.array(x)
        self._run()
        for name, new in self.apart.items():
            state[name][...] = new
        return self.logits

    def _run(self) -> None:
        self.device.wait()
        self.session.run_with_iobinding(self.binding, self.options)
