"""Opening a saved folder: with its native code if that is trusted, or else from its graph."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch

from ....errors import first_line
from ....files import PathLike
from ....layout import Layout, OptionalIO
from ....layout.formats import torch_manifest
from ....layout.formats.torch_manifest import NativeCode, StoredGraphs, StoredStep, TorchManifest
from ....passes import Block, Facts, set_facts
from ....policies.eviction import eviction_kinds
from ....report import Report
from ....runtime import Engine, open_engine
from ..device import machine, plain_mode
from ..inductor import cpp_compiler
from ..kernels import report_of_loaded
from ..runner import TorchRunner
from .graphs import read_graph
from .native import NativeRunner
from .trust import was_built_by_user

Runner = TypeVar("Runner", bound=TorchRunner)

UNTRUSTED = "was not built by you, and is run only with trust_native=True (--trust-native)"


@plain_mode()
def open_saved(
    folder: PathLike, device: torch.device, backend: str | None, trust_native: bool = False
) -> tuple[Engine, Report]:
    """Open a saved folder, by default with the back end that it was saved with.

    Its native libraries are loaded only if this user has built them, or with ``trust_native``.
    """
    if not isinstance(trust_native, bool):
        raise ValueError(f"trust_native must be True or False, not {trust_native!r}")
    path = Path(folder)
    manifest = TorchManifest.read(path)
    manifest.check_files(path)
    backend = backend or _stored_backend(path, manifest)
    read = functools.partial(
        read_runner,
        folder=path,
        layout=manifest.layout.load(),
        optional_io=manifest.load_optional_io(),
        device=device,
    )
    if backend == "inductor" and manifest.native is not None:
        obstacle = _difference(manifest.native, device)
        if obstacle is None and not (trust_native or was_built_by_user(path, manifest)):
            obstacle = UNTRUSTED
        if obstacle is None:
            native = read(NativeRunner, backend=backend)
            try:
                native.open(path, manifest.native)
                return open_engine(folder, manifest, native)
            except (RuntimeError, OSError) as error:
                obstacle = f"cannot be loaded here ({first_line(error)})"
        instead = "the graph will be compiled again. Save it anew to keep the result"
        if device.type == "cpu" and cpp_compiler() is None:
            backend = "eager"
            instead = "the graph will run uncompiled, and more slowly, as there is no C++ compiler"
        warnings.warn(f"the native code in {folder} {obstacle}, so {instead}.", stacklevel=2)
    engine, report = open_engine(folder, manifest, read(TorchRunner, backend=backend))
    return engine, report_of_loaded(report, backend, device)


def read_runner(
    kind: type[Runner],
    *,
    folder: Path,
    layout: Layout,
    optional_io: OptionalIO,
    backend: str,
    device: torch.device,
) -> Runner:
    """Build a runner from a folder's graphs and weights."""
    weights = safetensors.torch.load_file(folder / torch_manifest.WEIGHTS, str(device))
    read = functools.partial(read_graph, weights=weights, device=device)

    def runner_of(stored: StoredStep) -> Runner:
        with _damage_named(folder):
            step = read(stored.step, calls_blocks=True)
            kinds = eviction_kinds(layout)
            blocks = tuple(Block(read(b.nodes), b.shapes, b.stored) for b in stored.blocks)
            evictions = {kinds[e.group, e.first]: read(e.nodes).forward for e in graphs.evictions}
        set_facts(step, Facts(str(folder), device, None, blocks=blocks, optional_io=optional_io))
        return kind(step, evictions, layout, backend)

    with _damage_named(folder):
        graphs = StoredGraphs.model_validate_json((folder / torch_manifest.GRAPHS).read_bytes())
    runner = runner_of(graphs)
    if graphs.wide is not None:
        runner.optional_io = optional_io
        runner.embeddings_runner = functools.cache(functools.partial(runner_of, graphs.wide))
    return runner


def _stored_backend(folder: Path, manifest: TorchManifest) -> str:
    """Return the folder's back end. It may not choose one for debugging, which writes files."""
    name = manifest.backend
    if name in ("inductor", "eager", "aot_eager") or name in torch.compiler.list_backends():
        return name
    raise ValueError(f"{folder} was saved for the back end {name!r}: give backend= (--backend)")


@contextlib.contextmanager
def _damage_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, AttributeError, TypeError, RuntimeError) as error:
        path = folder / torch_manifest.GRAPHS
        raise ValueError(
            f"{path} is damaged, or needs a newer torch: {first_line(error)}"
        ) from error


def _difference(code: NativeCode, device: torch.device) -> str | None:
    """Return why the code does not fit this machine, or None if it does."""
    if device.type != "cpu":
        return "is for a CPU"
    for what, here in machine().items():
        then = code.machine.get(what)
        if then != here:
            both = "" if what == "processor" else f" ({then}, not {here})"
            return f"was compiled for another {what}{both}"
    return None
