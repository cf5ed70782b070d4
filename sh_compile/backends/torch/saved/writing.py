"""Writing the folder of ``save_pretrained``, whole or not at all. ``reading.py`` opens it."""

import warnings
from pathlib import Path
from typing import Any

from ....errors import honest_about_memory
from ....files import PathLike, atomic_folder
from ....frontend.hf.encoder import Encoder, Inputs
from ....layout.formats import torch_manifest
from ....layout.formats.folders import check_keeps_edits, check_replaceable
from ....layout.formats.torch_manifest import (
    StoredBlock,
    StoredEviction,
    StoredGraphs,
    StoredStep,
    TorchManifest,
)
from ....passes import facts
from ....progress import stage
from ....runtime import Engine, store_engine
from ....verify import expect
from ...bundle import Bundle
from ...encoders import store_encoder, verify_encoder, write_encoder
from ...weights import save_weights
from ..device import plain_mode
from ..runner import TorchRunner
from . import tracing
from .graphs import GraphWriter
from .native import KINDS, compile_natively
from .reading import open_saved, read_runner
from .trust import record_as_built


@honest_about_memory()
@plain_mode("cpu", "cuda")
def save_folder(folder: PathLike, bundle: Bundle, runner: TorchRunner) -> None:
    """Write and verify a saved folder.

    ``runner`` has the graph to store, which gives the same logits as the bundle's own.
    """
    engine = bundle.engine
    device = facts(runner.graph).device
    check_replaceable(folder)
    with atomic_folder(folder) as scratch:
        bundle.add_files(scratch)
        edited = check_keeps_edits(folder, scratch, bundle.name)
        with stage("Writing the graph and the weights"):
            encoder = store_encoder(scratch, bundle, _save_encoder)
            _write_graphs(scratch, runner)
        native = None
        if runner.backend == "inductor" and device.type == "cpu":
            stored = read_runner(
                TorchRunner,
                folder=scratch,
                layout=engine.layout,
                optional_io=runner.optional_io,
                backend=runner.backend,
                device=device,
            )
            native = compile_natively(stored, scratch, has_encoder=bool(encoder))
        common = store_engine(scratch, engine, engine.layout, bundle.report, bundle.name)
        manifest = TorchManifest(**common, **encoder, backend=runner.backend, native=native)
        manifest.complete(scratch, edited)

        with stage("Verifying"):
            uncompiled = Engine(runner.eager(), engine.layout, engine.weights, engine.bounds)
            expected = expect(uncompiled, bundle.report)
            for backend in ("eager", "inductor") if native else ("eager",):
                reopened, _ = open_saved(scratch, device, backend, trust_native=True)
                expected.verify(reopened, "save_pretrained")
        check_replaceable(folder)  # again, since the folder may have changed in these minutes
        check_keeps_edits(folder, scratch, bundle.name)
        if native is not None:
            _record(scratch)


def _record(folder: Path) -> None:
    try:
        record_as_built(folder, TorchManifest.read(folder))
    except OSError as error:
        warnings.warn(
            f"it cannot be recorded that you have built this folder ({error}). Unless you load it "
            "with trust_native=True (--trust-native), it will be compiled again.",
            stacklevel=2,
        )


def _write_graphs(folder: Path, runner: TorchRunner) -> None:
    layout = runner.layout
    evictions = []
    device = facts(runner.graph).device
    writer = GraphWriter(device)
    step = _write_step(writer, runner)
    embeddings_step = (
        _write_step(writer, runner.embeddings_runner()) if any(runner.optional_io) else None
    )
    # Groups of heads that have the same kind of eviction share one stored graph.
    one_of_each = {kind: key for key, kind in runner.evict.kinds.items()}
    for kind, (group, first) in one_of_each.items():
        inputs = tracing.eviction_inputs(layout.groups[group], device)
        graph = tracing.aten_graph(tracing.export(runner.evict.functions[kind], inputs))
        evictions.append(StoredEviction(group=group, first=first, nodes=writer.write(graph)))
    graphs = StoredGraphs(**dict(step), evictions=evictions, wide=embeddings_step)
    (folder / torch_manifest.GRAPHS).write_text(
        graphs.model_dump_json(exclude_defaults=True), "utf-8"
    )
    save_weights(writer.weights, folder / torch_manifest.WEIGHTS)


def _write_step(writer: GraphWriter, runner: TorchRunner) -> StoredStep:
    split = runner.split
    blocks = []
    step = writer.write(split)
    examples = tracing.block_inputs(split, runner.layout, *KINDS["any"])
    for block, inputs in zip(facts(split).blocks, examples, strict=True):
        graph = tracing.aten_graph(tracing.export(block.graph.forward, inputs, block.shapes))
        nodes = writer.write(graph)
        blocks.append(StoredBlock(nodes=nodes, shapes=block.shapes, stored=block.stored))
    return StoredStep(step=step, blocks=blocks)


def _save_encoder(folder: Path, encoder: Encoder, examples: list[Inputs]) -> dict[str, Any]:
    verify_encoder(write_encoder(folder, encoder, with_submodules=True), encoder, examples)
    return {}
