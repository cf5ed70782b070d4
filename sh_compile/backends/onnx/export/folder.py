"""Writing an export folder, whole or not at all."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir
import torch
from torch import fx

from ....errors import UnsupportedModelError, honest_about_memory
from ....files import PathLike, atomic_folder
from ....layout import Layout, output_name
from ....layout.formats import manifest
from ....layout.formats.manifest import EvictionGraphs, Port, StepGraph, check_replaceable
from ....passes import facts
from ....policies import Policy
from ....policies.eviction import Eviction, eviction_kinds
from ....report import Report
from ....runtime import Engine, RecallEngine
from ...torch.device import TorchDevice
from ..run.runner import open_folder
from ..run.sessions import check_providers
from .aliasing import find_hazard
from .convert import convert_eviction, convert_step, longest_step
from .verify_export import verify_export

STEP_FILE = "model.onnx"


@honest_about_memory()
def export_folder(
    folder: PathLike,
    gm: fx.GraphModule,
    engine: Engine,
    policy: Policy,
    report: Report,
    source: str,
    add_files: Callable[[Path], None],
) -> None:
    layout = engine.layout
    if layout.dtype not in ("float32", "float16"):
        raise ValueError(
            f"ONNX Runtime lacks kernels for {layout.dtype}: load the model in float32 or float16"
        )
    check_replaceable(folder)
    with atomic_folder(folder) as scratch:
        step = _write_step(scratch, gm, layout)
        evictions = _write_evictions(scratch, layout, policy)
        add_files(scratch)
        model, ends = (engine.weights.fingerprint(), engine.weights.behaviour()), None
        if isinstance(engine, RecallEngine):
            engine.lexicon.signatures.tofile(scratch / manifest.SIGNATURES)
            ends = engine.lexicon.message_ends
        described = manifest.Manifest.of(*model, source, layout, step, evictions, report, ends)
        described.complete(scratch)
        on_cpu = check_providers(None), TorchDevice("cpu"), torch.get_num_threads()
        try:
            exported, _ = open_folder(scratch, *on_cpu)
        except ValueError as error:
            reason = str(error).replace(str(scratch), str(folder))
            raise UnsupportedModelError(report.model, "ONNX Runtime", reason) from error
        verify_export(exported, gm, policy)
        del exported  # it maps the files, which some systems will then not rename
        check_replaceable(folder)  # minutes have passed


def _write_step(folder: Path, gm: fx.GraphModule, layout: Layout) -> StepGraph:
    model = convert_step(gm, layout)
    written, in_place = {value.name for value in model.graph.outputs}, []
    for tensor in layout.tensors:
        if output_name(tensor.name) in written:
            hazard = find_hazard(model.graph, tensor.name, output_name(tensor.name))
            if hazard is None:
                in_place.append(tensor.name)
            elif tensor.has_slots:  # other state is small enough to copy
                raise UnsupportedModelError(facts(gm).model, "state binding", hazard)
    ir.save(model, folder / STEP_FILE, external_data=f"{STEP_FILE}.data")
    return StepGraph(
        file=STEP_FILE,
        inputs=list(map(_port, model.graph.inputs)),
        outputs=list(map(_port, model.graph.outputs)),
        in_place=in_place,
        max_tokens=longest_step(gm, layout),
    )


def _port(value: ir.Value) -> Port:
    assert value.name is not None and value.dtype is not None and value.shape is not None
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return Port(name=value.name, dtype=value.dtype.numpy().name, shape=shape)


def _write_evictions(folder: Path, layout: Layout, policy: Policy) -> list[EvictionGraphs]:
    kinds, files = eviction_kinds(layout), dict[Eviction, str]()
    for (group, _), kind in kinds.items():
        if kind not in files:
            files[kind] = f"evict_{len(files)}.onnx"
            ir.save(convert_eviction(kind, layout.groups[group], policy), folder / files[kind])
    return [
        EvictionGraphs(group=group, first=files[kind], later=files[kinds[group, False]])
        for (group, first), kind in kinds.items()
        if first
    ]
