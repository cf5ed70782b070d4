"""Opening a *saved folder*, which is what ``save_pretrained`` writes.

It holds the weights, the graphs as JSON, and perhaps *native code*: libraries that AOTInductor has
compiled from those graphs. The libraries run if they fit this machine and are trusted. Otherwise
the graphs do.
"""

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
from ..kernels import refuse_faulty_kernels, report_of_loaded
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
    refuse_faulty_kernels()
    path = Path(folder)
    manifest = TorchManifest.read(path)
    manifest.check_files(path)
    backend = backend or _stored_backend(path, manifest)
    make_runner = functools.partial(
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
            native = make_runner(NativeRunner, backend=backend)
            try:
                native.open(path, manifest.native)
                return open_engine(folder, manifest, native)
            except (RuntimeError, OSError) as error:
                refuse_faulty_kernels()
                obstacle = f"cannot be loaded here ({first_line(error)})"
        instead = "the graph will be compiled again. Save it anew to keep the result"
        if device.type == "cpu" and cpp_compiler() is None:
            backend = "eager"
            instead = "the graph will run uncompiled, and more slowly, as there is no C++ compiler"
        warnings.warn(f"the native code in {folder} {obstacle}, so {instead}.", stacklevel=2)
    engine, report = open_engine(folder, manifest, make_runner(TorchRunner, backend=backend))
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
    """Build a runner of the class ``kind`` from a folder's graphs and weights.

    The step graph, which runs the model on some tokens, is stored in pieces. Its outer graph calls
    *blocks*, the subgraphs that the layers share. Each kind of eviction has a graph of its own.
    """
    weights = safetensors.torch.load_file(folder / torch_manifest.WEIGHTS, str(device))
    with _damage_named(folder):
        graphs = StoredGraphs.model_validate_json((folder / torch_manifest.GRAPHS).read_bytes())
    build_graph = functools.partial(read_graph, weights=weights, device=device)

    def runner_of(stored: StoredStep) -> Runner:
        with _damage_named(folder):
            step = build_graph(stored.step, calls_blocks=True)
            kinds = eviction_kinds(layout)
            # `block.stored` numbers the block's inputs that are weights.
            blocks = tuple(
                Block(build_graph(block.nodes), block.shapes, block.stored)
                for block in stored.blocks
            )
            # A group of heads has one graph for a row's first eviction, and one for later ones.
            evictions = {
                kinds[eviction.group, eviction.first]: build_graph(eviction.nodes).forward
                for eviction in graphs.evictions
            }
        step_facts = Facts(
            model=str(folder), device=device, fake_mode=None, blocks=blocks, optional_io=optional_io
        )
        set_facts(step, step_facts)
        return kind(step, evictions, layout, backend)

    runner = runner_of(graphs)
    # `wide` is the stored name of the embeddings step, which also takes input embeddings, position
    # offsets or an encoder's KV. Its runner is built when it is first needed.
    if graphs.wide is not None:
        runner.optional_io = optional_io
        runner.embeddings_runner = functools.cache(functools.partial(runner_of, graphs.wide))
    return runner


def _stored_backend(folder: Path, manifest: TorchManifest) -> str:
    """Return the back end that the manifest names, or raise if only the caller may choose it.

    A folder must not select one of torch's debugging back ends, some of which write files.
    """
    name = manifest.backend
    if name in ("inductor", "eager", "aot_eager") or name in torch.compiler.list_backends():
        return name
    raise ValueError(f"{folder} was saved for the back end {name!r}: give backend= (--backend)")


@contextlib.contextmanager
def _damage_named(folder: Path) -> Iterator[None]:
    """Turn an error in reading the stored graphs into a ValueError that names their file."""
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
        saved = code.machine.get(what)
        if saved != here:
            # A processor is described by a long list of its features, which is left out.
            details = "" if what == "processor" else f" ({saved}, not {here})"
            return f"was compiled for another {what}{details}"
    return None
