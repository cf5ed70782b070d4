"""Writing an export folder, whole or not at all."""

import gc
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from ....errors import UnsupportedModelError, honest_about_memory, import_extra
from ....files import PathLike, atomic_folder
from ....frontend.hf.encoder import Encoder, Inputs
from ....frontend.patches import exclusive
from ....layout import Layout, output_name
from ....layout.formats.folders import check_keeps_edits, check_replaceable
from ....layout.formats.onnx_manifest import EvictionGraphs, OnnxManifest, StepGraph
from ....passes import facts, has_experts, pipeline
from ....policies import Policy
from ....policies.eviction import Eviction, eviction_kinds
from ....progress import stage
from ....report import Report, format_bytes, without_kernels
from ....runtime import Engine, store_engine
from ....verify import Expected, expect
from ...bundle import Bundle
from ...encoders import store_encoder, verify_encoder, write_encoder
from ...torch.default_device import without_default_device
from ...torch.device import TorchDevice
from ...torch.runner import TorchRunner
from ..form import Form, check_per_channel
from ..run.aliasing import find_hazard
from ..run.runner import open_folder
from ..run.sessions import check_providers
from ..subgraphs.export import export_subgraphs
from ..subgraphs.run import use_subgraphs
from .convert import convert_eviction, convert_step, spec_of

STEP_FILE = "model.onnx"
# The model's type -> those that it can be exported in; by default the first.
TYPES = {
    "float32": ("float32",),
    "float16": ("float16", "float32"),
    "bfloat16": ("float32", "float16"),
}

Exportable = tuple[Bundle, fx.GraphModule, Policy]  # the graph has a cache
PER_CHANNEL_NOTE = "matmuls: in integers with a scale for each channel, for a CPU"


@without_default_device()
@honest_about_memory()
def export_folder(folder: PathLike, model: Callable[[], Exportable], form: Form) -> None:
    """Export the model that ``model()`` returns, and verify the folder in ONNX Runtime.

    If nothing else holds the model, it is freed before ONNX Runtime loads its own copy.
    """
    check_replaceable(folder)
    with atomic_folder(folder) as scratch:
        bundle, gm, policy = model()
        source = bundle.name
        bundle.add_files(scratch)
        edited = check_keeps_edits(folder, scratch, source)
        with stage("Converting to ONNX"):
            manifest, expected = _write(scratch, bundle, gm, policy=policy, form=form)
            manifest.complete(scratch, edited)
        del bundle, gm
        gc.collect()  # graphs refer to themselves
        with stage("Verifying in ONNX Runtime"):
            _verify(scratch, expected, shown_as=folder)
        check_replaceable(folder)  # again, since the folder may have changed in these minutes
        check_keeps_edits(folder, scratch, source)


def _verify(folder: Path, expected: Expected, shown_as: PathLike) -> None:
    """Run the folder, and close it: some systems cannot rename files that a session has mapped."""
    try:
        exported, _ = open_folder(
            folder, check_providers(None), TorchDevice("cpu"), torch.get_num_threads()
        )
    except ValueError as error:
        reason = str(error).replace(str(folder), str(shown_as))
        raise UnsupportedModelError(expected.model, "ONNX Runtime", reason) from error
    expected.verify(exported, "ONNX Runtime")


@exclusive()
def _write(
    folder: Path, bundle: Bundle, gm: fx.GraphModule, *, policy: Policy, form: Form
) -> tuple[OnnxManifest, Expected]:
    """Write the export's graphs, and return their manifest and the results that they must give."""
    original = bundle.engine.layout
    layout = original.converted(_choose_type(original, form.dtype))
    if form.per_channel:
        check_per_channel(bundle.report.weight_bits, layout.dtype)

    def uncompiled(wanted: Layout) -> Engine:
        graph = pipeline.convert(gm, getattr(torch, original.dtype), getattr(torch, wanted.dtype))
        runner = TorchRunner.of(graph, wanted, policy, "eager")
        return Engine(runner, wanted, bundle.engine.weights, bundle.engine.bounds)

    if layout != original:
        before = expect(uncompiled(original), bundle.report, evictions=False)
        before.verify(uncompiled(layout), f"conversion to {layout.dtype}")
    step = _write_step(folder, gm, original, form._replace(dtype=layout.dtype))
    evictions = _write_evictions(folder, layout, policy)
    report = _as_exported(bundle.report, layout, form)
    common = store_engine(folder, bundle.engine, layout, report, bundle.name)
    common |= store_encoder(folder, bundle, _export_encoder)
    manifest = OnnxManifest(**common, step=step, evictions=evictions)
    return manifest, expect(uncompiled(layout), bundle.report)


def _export_encoder(folder: Path, encoder: Encoder, examples: list[Inputs]) -> dict[str, Any]:
    import_extra("onnxscript", "onnx")
    encoder = encoder.in_float32()
    subgraphs = export_subgraphs(folder, encoder, examples[0])
    copy = write_encoder(folder, encoder, with_submodules=False)
    use_subgraphs(copy, folder, subgraphs, check_providers(None), torch.get_num_threads())
    verify_encoder(copy, encoder, examples)
    return {"parts": subgraphs}


def _choose_type(layout: Layout, asked: str | None) -> str:
    """Return the floating-point type to export in, or raise if ONNX Runtime cannot run it."""
    if (dtype := layout.dtype) not in TYPES:
        raise ValueError(f"ONNX Runtime lacks kernels for {dtype}: load the model in float32")
    if asked not in (None, *TYPES[dtype]):
        raise ValueError(
            f"a model in {dtype} can be exported in {' or '.join(TYPES[dtype])}, but not in {asked}"
            + (": load it in float16" if asked == "float16" else "")
        )
    if asked is None and dtype not in TYPES[dtype]:
        warnings.warn(
            f"ONNX Runtime lacks kernels for {dtype}, so the export is in float32, and its cache "
            f"takes {format_bytes(layout.converted('float32').nbytes)} a sequence. Give "
            'dtype="float32" to agree, or dtype="float16" for half the size.',
            stacklevel=2,
        )
    return asked or TYPES[dtype][0]


def _as_exported(report: Report, layout: Layout, form: Form) -> Report:
    return replace(
        without_kernels(report),
        cache_bytes=layout.nbytes,
        full_cache_bytes=layout.full_cache_bytes(report.compared_at),
        notes=(*report.notes, PER_CHANNEL_NOTE) if form.per_channel else report.notes,
    )


def _write_step(folder: Path, gm: fx.GraphModule, layout: Layout, form: Form) -> StepGraph:
    model = convert_step(gm, layout, form.dtype)
    if form.per_channel:
        model = pipeline.per_channel(model)
    written = {value.name for value in model.graph.outputs}
    in_place = []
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
        inputs=[spec_of(value) for value in model.graph.inputs if not value.is_initializer()],
        outputs=list(map(spec_of, model.graph.outputs)),
        in_place=in_place,
        max_tokens=layout.longest_step,
        varies=bool(has_experts(gm) or gm.graph.find_nodes(op="call_module")) or None,
    )


def _write_evictions(folder: Path, layout: Layout, policy: Policy) -> list[EvictionGraphs]:
    kinds = eviction_kinds(layout)
    files = dict[Eviction, str]()
    for (group, _), kind in kinds.items():
        if kind not in files:
            files[kind] = f"evict_{len(files)}.onnx"
            ir.save(convert_eviction(kind, layout.groups[group], policy), folder / files[kind])
    return [
        EvictionGraphs(group=group, first=files[kind], later=files[kinds[group, False]])
        for (group, first), kind in kinds.items()
        if first
    ]
