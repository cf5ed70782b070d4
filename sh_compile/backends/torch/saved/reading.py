"""Opening a saved model."""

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
from ....report import Report, without_kernels
from ....runtime import Engine, open_engine
from ..device import machine, plain_mode
from ..kernels import uses_kernels
from ..runner import TorchRunner
from .graphs import read_graph
from .native import NativeRunner

Runner = TypeVar("Runner", bound=TorchRunner)


@plain_mode()
def open_saved(
    folder: PathLike, device: torch.device, backend: str | None
) -> tuple[Engine, Report]:
    """By default with the back end that it was saved with."""
    manifest = TorchManifest.read(folder)
    manifest.check_files(folder)
    backend = backend or manifest.backend
    parts = Path(folder), manifest.layout.load(), manifest.load_optional_io(), backend, device
    if backend == "inductor" and manifest.native is not None:
        if (obstacle := _difference(manifest.native, device)) is None:
            native = read_runner(NativeRunner, *parts)
            try:
                native.open(Path(folder), manifest.native)
                return open_engine(folder, manifest, native)
            except (RuntimeError, OSError) as error:
                obstacle = f"cannot be loaded here ({first_line(error)})"
        warnings.warn(
            f"the code in {folder} {obstacle}, so the graph will be compiled again. Save it anew "
            "to keep the result.",
            stacklevel=2,
        )
    engine, report = open_engine(folder, manifest, read_runner(TorchRunner, *parts))
    return engine, report if uses_kernels(backend, device) else without_kernels(report)


def read_runner(
    kind: type[Runner],
    folder: Path,
    layout: Layout,
    optional_io: OptionalIO,
    backend: str,
    device: torch.device,
) -> Runner:
    weights = safetensors.torch.load_file(folder / torch_manifest.WEIGHTS, str(device))
    read = functools.partial(read_graph, weights=weights, device=device)

    def runner_of(stored: StoredStep) -> Runner:
        with _damage_named(folder):
            step = read(stored.step)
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


@contextlib.contextmanager
def _damage_named(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, AttributeError) as error:
        path = folder / torch_manifest.GRAPHS
        raise ValueError(
            f"{path} is damaged, or needs a newer torch: {first_line(error)}"
        ) from error


def _difference(code: NativeCode, device: torch.device) -> str | None:
    if device.type != "cpu":
        return "is for a CPU"
    for what, here in machine().items():
        if (then := code.machine.get(what)) != here:
            both = "" if what == "processor" else f" ({then}, not {here})"
            return f"was compiled for another {what}{both}"
    return None
