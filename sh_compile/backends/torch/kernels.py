"""Getting the C++ kernels into the process: built once for a machine, and loaded once."""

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
    """Tell whether graphs for this back end and device are lowered to our own kernels."""
    return backend == "inductor" and device.type == "cpu"


@functools.cache
def built_kernels() -> Path | None:
    """Build the library, unless Inductor's cache folder has it. Without one, ATen runs."""
    key = hashlib.sha256(repr(machine()).encode()).hexdigest()[:32]
    library = cache_folder() / f"sh_compile-{key}.so"
    if not library.exists():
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
    """Load and check a library of the kernels, by default the one that is built here.

    All libraries that ``machine`` allows are the same, so a process loads only its first.
    """
    with _LOCK:
        if _loaded:
            return
        library = library or built_kernels()
        if library is not None:
            torch.ops.load_library(library)
            kernels.check_kernels()
            _loaded.append(library)
