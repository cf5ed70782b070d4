"""Checks ONNX Runtime's execution providers, and opens sessions with our options."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import psutil

from ....errors import first_line
from ....layout import dtype_name
from ....runtime import Array, Device
from .cuda_libraries import load_cuda_libraries

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
CUDA_GRAPH = "enable_cuda_graph"  # an option of that provider
CUDA_HINT = "; the 'onnx-gpu' extra has it, once the package onnxruntime is uninstalled"
WARNINGS, ERRORS = 2, 3  # levels of ONNX Runtime's log

Provider = tuple[str, dict[str, Any]]


def check_providers(providers: Sequence[Any] | None) -> list[Provider]:
    """Return each provider with its options, or raise if one is missing or cannot be loaded."""
    listed = [providers] if isinstance(providers, str) else providers or [CPU]
    pairs = [(p, {}) if isinstance(p, str) else (p[0], dict(p[1])) for p in listed]
    available = ort.get_available_providers()
    for name, options in pairs:
        if name not in available:
            hint = CUDA_HINT if name == CUDA else ""
            raise ValueError(f"the provider {name} is not available, only {available}{hint}")
        if name == CUDA:
            load_cuda_libraries()
            options.setdefault("use_tf32", 0)  # TF32 rounds a matmul's operands to 10 bits
    return pairs


def captures(provider: Provider) -> bool:
    """Return whether the provider is asked to replay steps as CUDA graphs."""
    _, options = provider
    return str(options.get(CUDA_GRAPH, 0)).lower() in ("1", "true")


def without_capture(providers: list[Provider]) -> list[Provider]:
    """Return the providers without the option that captures CUDA graphs."""
    return [
        (name, {k: v for k, v in options.items() if k != CUDA_GRAPH}) for name, options in providers
    ]


def device_name(providers: list[Provider]) -> str:
    """Return the device on which a cache's state must be for these providers."""
    name, options = providers[0]
    return f"cuda:{options.get('device_id', 0)}" if name == CUDA else "cpu"


def default_threads() -> int:
    """Count threads as torch does: one for each physical core that the process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def open_session(
    path: Path, providers: list[Provider], threads: int, runs_seldom: bool = False
) -> ort.InferenceSession:
    """Load a graph. Raise if a provider does not start, and warn if one leaves work to the CPU.

    A graph that ``runs_seldom`` keeps none of its working memory on the CPU between runs.
    """
    options = ort.SessionOptions()
    options.log_severity_level = ERRORS
    first, _ = providers[0]
    can_place = hasattr(ort.InferenceSession, "get_provider_graph_assignment_info")
    if first != CPU and can_place:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    elif first != CPU:
        options.log_severity_level = WARNINGS  # an older ONNX Runtime warns of CPU nodes itself
    options.intra_op_num_threads = threads
    # Run the nodes in the file's order. The default order updates the importance of cached tokens
    # last, and so holds every layer's attention scores until then.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False  # a pattern would be kept for every shape of step
    options.enable_cpu_mem_arena = not runs_seldom
    options.add_session_config_entry("session.force_spinning_stop", "1")  # leave eviction the cores
    left_out = ["QDQPropagationTransformer"]  # it would quantize dequantized slots again
    try:
        session = ort.InferenceSession(
            path, options, providers=providers, enable_fallback=False, disabled_optimizers=left_out
        )
    except Exception as error:
        raise ValueError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
    for name, _ in providers:
        if name not in session.get_providers():
            raise ValueError(f"the provider {name} could not start; ONNX Runtime's log says why")
    if first != CPU and can_place:
        _check_placement(session, path, providers[0])
    return session


def _check_placement(session: ort.InferenceSession, path: Path, provider: Provider) -> None:
    from .placement import operators_on_cpu  # onnx_ir takes time to import

    operators = operators_on_cpu(session, path)
    if not operators:
        return
    listed = ", ".join(f"{count} {operator}" for operator, count in operators.most_common())
    finding = f"{provider[0]} leaves these nodes of {path.name} to the CPU: {listed}"
    if captures(provider):  # a replay would reuse the CPU nodes' first results for ever
        raise ValueError(f"{finding}. No CUDA graph can hold them, so leave {CUDA_GRAPH} off.")
    warnings.warn(f"{finding}. That costs copies and time.", stacklevel=2)


def bind(method: Callable[..., None], name: str, array: Array, device: Device) -> None:
    """Bind an array's memory by ``method``, an IOBinding's ``bind_input`` or ``bind_output``."""
    kind, _, index = device.name.partition(":")
    dtype = np.dtype(dtype_name(array.dtype))
    method(name, kind, int(index or 0), dtype, list(array.shape), device.address(array))
