"""Where our kernels are used, and how the C++ ones get into the process.

The C++ kernels are built once for a machine, and loaded once. Triton compiles a GPU's at launch.
"""

import contextlib
import functools
import hashlib
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ... import kernels
from ...files import atomic_file
from ...passes import KERNEL_NAMES
from ...progress import stage
from ...report import Report, without_kernels
from .device import machine
from .inductor import cache_folder, cpp_compiler

_LOCK = threading.RLock()
_BUILDING = threading.Lock()
_loaded: list[Path] = []
_faults: list[str] = []  # what a loaded library got wrong in its check


def uses_kernels(backend: str, device: torch.device) -> bool:
    """Tell whether graphs for this back end and device are lowered to our own kernels."""
    return backend == "inductor" and device.type in KERNEL_NAMES


def uses_cpp_kernels(backend: str, device: torch.device) -> bool:
    return uses_kernels(backend, device) and device.type == "cpu"


def report_of_loaded(report: Report, backend: str, device: torch.device) -> Report:
    """Correct a saved folder's report for the back end and the device that will run its graph."""
    if not uses_kernels(backend, device):
        return without_kernels(report)
    saved = KERNEL_NAMES["cpu" if device.type == "cuda" else "cuda"]
    actual = KERNEL_NAMES[device.type]
    sites = tuple(
        replace(site, lowering=site.lowering and site.lowering.replace(saved, actual))
        for site in report.sites
    )
    return replace(report, sites=sites)


@functools.cache
def built_kernels() -> Path | None:
    """Return the kernels' library, built now unless it is cached, or None if the build fails."""
    library = _library()
    if not library.exists():
        try:
            with stage("Compiling the kernels"):
                _build(cpp_compiler() or "c++", library)
        except (RuntimeError, OSError) as error:
            warnings.warn(
                f"the native kernels cannot be built here, so slower code runs: {error}",
                stacklevel=2,
            )
            return None
    return library


def build_kernels_meanwhile(backend: str, device: torch.device) -> None:
    """Start the kernels' build if it will be needed. Capturing a model leaves a core idle for it.

    A build that fails is silent here, and ``built_kernels`` tries again.
    """
    if not uses_cpp_kernels(backend, device) or _loaded or _BUILDING.locked():
        return

    def build(compiler: str, library: Path) -> None:
        with contextlib.suppress(RuntimeError, OSError):
            _build(compiler, library)

    with contextlib.suppress(OSError):  # as when the cache folder cannot be made
        if not (library := _library()).exists() and (compiler := cpp_compiler()):
            threading.Thread(target=build, args=(compiler, library), name="kernels").start()


@contextlib.contextmanager
def beside_the_build() -> Iterator[None]:
    """Compute on one thread fewer if the kernels are being built.

    Two of torch's threads on one core spin while they wait for each other, and take five times as
    long.
    """
    threads = torch.get_num_threads()
    if threads == 1 or not _BUILDING.locked():
        yield
        return
    torch.set_num_threads(threads - 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _library() -> Path:
    key = hashlib.sha256(repr(machine()).encode()).hexdigest()[:32]
    return cache_folder() / f"sh_compile-{key}.so"


def _build(compiler: str, library: Path) -> None:
    """Build the library, or wait for the thread that is building it."""
    with _BUILDING:
        if not library.exists():
            with atomic_file(library) as scratch:
                kernels.build(compiler, scratch)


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
            try:
                kernels.check_kernels()
            except RuntimeError as error:
                _faults.append(str(error))
                raise
            _loaded.append(library)


def refuse_faulty_kernels() -> None:
    """Raise if a library has failed its check in this process.

    It cannot be unloaded, and a saved graph calls its operators under any back end.
    """
    if _faults:
        raise RuntimeError(f"{_faults[0]} For a saved folder, do that in a new process.")
