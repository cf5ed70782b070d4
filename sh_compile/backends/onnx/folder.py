"""Writing an export folder, whole or not at all, and opening one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ...cache.eviction import Eviction
from ...cache.layout import Layout
from ...cache.weights import Weights
from ...errors import UnsupportedModelError
from ...files import PathLike, atomic_folder
from ...generation import Engine
from ...policies import Policy
from ...report import Report
from .manifest import NAME, Evictions, Manifest, Port, Step, output_name
from .runner import OnnxRunner, check_providers
from .verify import verify_export

if TYPE_CHECKING:
    import onnx_ir as ir

STEP_FILE = "model.onnx"


def open_folder(folder: PathLike, providers: Sequence[Any] | None) -> tuple[Engine, Manifest]:
    checked, manifest = check_providers(providers), Manifest.read(folder)
    manifest.check_files(folder)
    runner, report = OnnxRunner(Path(folder), manifest, checked), manifest.report
    limits = report.vocab_size, report.limit, report.context_length
    return Engine(runner, manifest.layout, Weights.known_as(manifest.model), *limits), manifest


def check_replaceable(folder: PathLike) -> None:
    """Raise unless the folder is absent, empty, or an earlier export with nothing added."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise ValueError(f"cannot export to {path}: it is a file")
    found = {
        str(p.relative_to(path)) for p in path.rglob("*") if not p.is_dir() or not any(p.iterdir())
    }
    ours = {NAME, *Manifest.read(path).files} if NAME in found else set()
    if others := sorted(found - ours):
        raise ValueError(f"{path} is not overwritten: it holds other files, such as {others[0]}")


def export_folder(
    folder: PathLike,
    gm: fx.GraphModule,
    engine: Engine,
    policy: Policy,
    report: Report,
    dtype: torch.dtype,
    source: str,
    add_files: Callable[[Path], None],
) -> None:
    if dtype not in (torch.float32, torch.float16):
        raise ValueError(
            f"ONNX Runtime lacks kernels for {dtype}: load the model in float32 or float16"
        )
    check_replaceable(folder)
    with atomic_folder(folder) as scratch:
        step = _write_step(scratch, gm, engine.layout)
        evictions = _write_evictions(scratch, engine.layout, policy)
        add_files(scratch)
        paths = sorted(p for p in scratch.rglob("*") if p.is_file())
        files = {p.relative_to(scratch).as_posix(): p.stat().st_size for p in paths}
        fingerprint = engine.weights.fingerprint()
        manifest = Manifest(
            fingerprint, source, dtype, engine.layout, step, evictions, report, files
        )
        manifest.write(scratch)
        try:
            exported, _ = open_folder(scratch, None)
        except ValueError as error:
            reason = str(error).replace(str(scratch), str(folder))
            raise UnsupportedModelError(report.model, "ONNX Runtime", reason) from error
        verify_export(exported, gm, policy, dtype)
        del exported  # it maps the files, which some systems will then not rename
        check_replaceable(folder)  # minutes have passed


def _write_step(folder: Path, gm: fx.GraphModule, layout: Layout) -> Step:
    # Imported here, so that a process which only runs a folder does not pay for the converter.
    import onnx_ir as ir

    from .aliasing import find_hazard
    from .convert import convert_step, longest_step

    model = convert_step(gm, layout)
    written, in_place = {value.name for value in model.graph.outputs}, []
    for tensor in layout.tensors:
        if output_name(tensor.name) in written:
            hazard = find_hazard(model.graph, tensor.name, output_name(tensor.name))
            if hazard is None:
                in_place.append(tensor.name)
            elif tensor not in layout.carried:  # carried state is small enough to copy
                raise UnsupportedModelError(gm.meta["model"], "state binding", hazard)
    ir.save(model, folder / STEP_FILE, external_data=f"{STEP_FILE}.data")
    ports = [list(map(_port, values)) for values in (model.graph.inputs, model.graph.outputs)]
    return Step(STEP_FILE, ports[0], ports[1], in_place, longest_step(gm, layout))


def _port(value: ir.Value) -> Port:
    assert value.name is not None and value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return Port(value.name, value.dtype.numpy().name, shape)


def _write_evictions(folder: Path, layout: Layout, policy: Policy) -> list[Evictions]:
    import onnx_ir as ir

    from .convert import convert_eviction

    files: dict[Eviction, str] = {}
    entries = []
    for number, group in enumerate(layout.groups):
        if group.ring:
            continue
        pair = [Eviction.of(layout, group, first) for first in (True, False)]
        for eviction in pair:
            if eviction not in files:
                files[eviction] = f"evict_{len(files)}.onnx"
                ir.save(convert_eviction(eviction, group, policy), folder / files[eviction])
        entries.append(Evictions(number, files[pair[0]], files[pair[1]]))
    return entries
