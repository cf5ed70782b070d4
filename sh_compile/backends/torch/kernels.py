"""Getting the native kernels into the process: built once for a machine, and loaded once."""

import functools
import hashlib
import threading
import warnings
from pathlib import Path

import torch

from ... import kernels
from ...files import atomic_file
from ...progress import stage
from .device import machine
from .inductor import cache_folder, cpp_compiler

_LOCK = threading.RLock()
_loaded: list[Path] = []


def uses_kernels(backend: str, device: torch.device) -> bool:
    return backend == "inductor" and device.type == "cpu"


@functools.cache
def built_kernels() -> Path | None:
    """The library, kept beside Inductor's cache. Without one, the operators' ATen bodies run."""
    key = hashlib.sha256(repr(machine()).encode()).hexdigest()[:32]
    if not (library := cache_folder() / f"sh_compile-{key}.so").exists():
        try:
            with stage("Compiling the kernels"), atomic_file(library) as scratch:
                kernels.build(cpp_compiler() or "c++", scratch)
        except (RuntimeError, OSError) as error:
            warnings.warn(
                f"the native kernels cannot be built here, so slower code runs: {error}",
                stacklevel=2,
            )
            return None
    return library


def load_kernels(library: Path | None = None) -> None:
    """By default those built here. All that ``machine`` allows are the same, so one is enough."""
    with _LOCK:
        if not _loaded and (library := library or built_kernels()):
            torch.ops.load_library(library)
            kernels.check_kernels()
            _loaded.append(library)
