"""Runs an exported folder in ONNX Runtime, on state that stays where it is."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ...cache.eviction import Eviction, Job
from ...cache.layout import dtype_name
from ...cache.state import State
from ...errors import first_line
from ..bound import Latest
from .manifest import Manifest, output_name

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
INPUTS = ("tokens", "seen", "count", "pick")

Provider = tuple[str, dict[str, Any]]


def check_providers(providers: Sequence[Any] | None) -> list[Provider]:
    listed = [providers] if isinstance(providers, str) else providers or [CPU]
    pairs = [(p, {}) if isinstance(p, str) else (p[0], dict(p[1])) for p in listed]
    for name, _ in pairs:
        if name not in (available := ort.get_available_providers()):
            hint = "; the 'onnx-gpu' extra has it" if name == CUDA else ""
            raise ValueError(f"the provider {name} is not available, only {available}{hint}")
    if pairs[0][0] == CUDA and not torch.cuda.is_available():
        raise ValueError(f"the provider {CUDA} needs a GPU that torch can use, to hold the cache")
    return pairs


class OnnxRunner:
    def __init__(self, folder: Path, manifest: Manifest, providers: list[Provider]) -> None:
        name, options = providers[0]
        self.device = torch.device(f"cuda:{options.get('device_id', 0)}" if name == CUDA else "cpu")
        self.longest_step = manifest.step.max_tokens
        self.manifest = manifest
        self.threads = torch.get_num_threads()
        self.openmp = ThreadpoolController().select(user_api="openmp")
        self.session = _open(folder / manifest.step.file, providers, self.threads)
        self.captures = str(options.get("enable_cuda_graph", 0)).lower() in ("1", "true")
        self.graph_ids = itertools.count()
        self.bindings = Latest[_Binding]()

        # Eviction runs on another row each time, so it cannot be a CUDA graph.
        plain = [
            (n, {k: v for k, v in o.items() if k != "enable_cuda_graph"}) for n, o in providers
        ]
        files = {
            Eviction.of(manifest.layout, manifest.layout.groups[entry.group], first): file
            for entry in manifest.evictions
            for first, file in ((True, entry.first), (False, entry.later))
        }
        sessions = {file: _open(folder / file, plain, 1) for file in set(files.values())}
        self.evictions = {eviction: sessions[file] for eviction, file in files.items()}

    def step(
        self, tokens: Tensor, seen: Tensor, count: Tensor, pick: Tensor, state: State
    ) -> Tensor:
        inputs = tokens, seen, count, pick
        binding = self.bindings.get(inputs, state, lambda: _Binding(self, inputs, state))
        return binding.run(inputs, state)

    def running(self) -> AbstractContextManager[object]:
        """Keep torch to one thread: its others would go on spinning while ONNX Runtime works."""
        return self.openmp.limit(limits=1)

    def evict(self, jobs: Sequence[Job]) -> None:
        # One eviction is too small to share among threads, so each takes whole ones from a queue.
        workers = 1 if self.device.type == "cuda" else min(self.threads, len(jobs))
        with ThreadPoolExecutor(workers, initializer=self._start_worker) as pool:
            list(pool.map(self._evict, [iter(jobs)] * workers))

    def _start_worker(self) -> None:
        torch.get_num_threads()  # makes torch set up this thread now, and not undo the limit later
        self.openmp.limit(limits=1)

    def _evict(self, jobs: Iterable[Job]) -> None:
        """Jobs of one kind that follow each other share the buffers for their results."""
        position = torch.zeros(1, dtype=torch.int64, device=self.device)
        for eviction, alike in itertools.groupby(jobs, lambda job: job.eviction):
            session, results = self.evictions[eviction], list[Tensor]()
            binding = session.io_binding()
            for _, seen, tensors in alike:
                if not results:
                    results = [torch.empty_like(x) for x in tensors]
                    for field, new in zip(eviction.fields, results, strict=True):
                        _bind(binding.bind_output, output_name(field), new)
                _bind(binding.bind_input, "seen", position.fill_(seen))
                for field, old in zip(eviction.fields, tensors, strict=True):
                    _bind(binding.bind_input, field, old)
                _wait_for_torch(self.device)
                session.run_with_iobinding(binding)
                torch._foreach_copy_(list(tensors), results)


class _Binding:
    """The buffers of a step with given shapes and state. Decode uses one for many steps."""

    def __init__(self, runner: OnnxRunner, inputs: Sequence[Tensor], state: State) -> None:
        step, self.session = runner.manifest.step, runner.session
        self.binding, self.options = self.session.io_binding(), None
        self.inputs = [torch.zeros_like(x, device=runner.device).contiguous() for x in inputs]
        logits = step.outputs[0]
        shape, dtype = (len(inputs[3]), int(logits.shape[1])), getattr(torch, logits.dtype)
        self.logits = torch.empty(shape, dtype=dtype, device=runner.device)
        written = {port.name for port in step.outputs}
        self.apart = {
            name: torch.empty_like(x)
            for name, x in state.items()
            if output_name(name) in written and name not in step.in_place
        }
        buffers = dict(zip(INPUTS, self.inputs, strict=True)) | state | {"logits": self.logits}
        buffers |= {output_name(name): x for name, x in (state | self.apart).items()}
        for port in step.inputs:
            _bind(self.binding.bind_input, port.name, buffers[port.name])
        for port in step.outputs:
            _bind(self.binding.bind_output, port.name, buffers[port.name])

        if runner.captures:
            decodes = inputs[0].shape[1] == 1
            graph_id = next(runner.graph_ids) if decodes else -1
            self.options = ort.RunOptions()
            self.options.add_run_config_entry("gpu_graph_id", str(graph_id))
            if decodes:  # capturing runs the step several times, so do it on padding alone
                self._run()

    def run(self, inputs: Sequence[Tensor], state: State) -> Tensor:
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer.copy_(x)
        self._run()
        for name, new in self.apart.items():
            state[name].copy_(new)
        return self.logits

    def _run(self) -> None:
        _wait_for_torch(self.logits.device)
        self.session.run_with_iobinding(self.binding, self.options)


def _bind(bind: Any, name: str, x: Tensor) -> None:
    kind = np.dtype(dtype_name(x.dtype))
    bind(name, x.device.type, x.device.index or 0, kind, list(x.shape), x.data_ptr())


def _wait_for_torch(device: torch.device) -> None:
    if device.type == "cuda":  # ONNX Runtime works on a stream of its own
        torch.cuda.current_stream(device).synchronize()


def _open(path: Path, providers: list[Provider], threads: int) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    # In the order of the file. The default puts off all tallies, and holds every layer's scores.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False  # a pattern would be kept for every shape of step
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave eviction the cores
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # it would quantise again
    try:
        session = ort.InferenceSession(path, options, providers=providers, enable_fallback=False)
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
    for name, _ in providers:
        if name not in session.get_providers():
            raise ValueError(f"the provider {name} could not start; ONNX Runtime's log says why")
    return session
