"""Writing a saved model, whole or not at all."""

import shutil
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ....errors import honest_about_memory
from ....files import PathLike, atomic_folder
from ....layout.formats import saved
from ....layout.formats.folders import check_replaceable
from ....layout.formats.saved import Saved, StoredBlock, StoredEviction, StoredGraphs
from ....passes import facts
from ....progress import stage
from ....runtime import Engine, store_engine
from ....verify import expect
from ...source import Source
from ..device import plain_mode
from ..runner import TorchRunner
from . import tracing
from .graphs import GraphWriter
from .native import KINDS, compile_natively
from .reading import open_saved, read_runner


@honest_about_memory()
@plain_mode("cpu", "cuda")
def save_folder(folder: PathLike, source: Source, runner: TorchRunner) -> None:
    """``runner`` has the graph to store, which gives the logits of the source's own."""
    own, device = source.engine, facts(runner.graph).device
    check_replaceable(folder)
    with atomic_folder(folder) as scratch:
        with stage("Writing the graph and the weights"):
            _write_graphs(scratch, runner)
        native = None
        if runner.backend == "inductor" and device.type == "cpu":
            stored = read_runner(TorchRunner, scratch, own.layout, runner.backend, device)
            native = compile_natively(stored, scratch)
        source.add_files(scratch)
        common = store_engine(scratch, own, own.layout, source.report, source.name)
        Saved(**common, backend=runner.backend, native=native).complete(scratch)

        with stage("Verifying"):
            uncompiled = TorchRunner(runner.graph, runner.evict.functions, own.layout, "eager")
            expected = expect(
                Engine(uncompiled, own.layout, own.weights, own.bounds), source.report
            )
            for backend in ("eager", "inductor") if native else ("eager",):
                expected.verify(open_saved(scratch, device, backend)[0], "save_pretrained")
        check_replaceable(folder)  # minutes have passed


def _write_graphs(folder: Path, runner: TorchRunner) -> None:
    split, layout = runner.split, runner.layout
    writer, blocks, evictions = GraphWriter(device := facts(split).device), [], []
    step, examples = writer.write(split), tracing.block_inputs(split, layout, *KINDS["any"])
    for block, inputs in zip(facts(split).blocks, examples, strict=True):
        graph = tracing.aten_graph(tracing.export(block.graph.forward, inputs, block.shapes))
        blocks.append(
            StoredBlock(nodes=writer.write(graph), shapes=block.shapes, stored=block.stored)
        )
    for kind, (group, first) in {kind: key for key, kind in runner.evict.kinds.items()}.items():
        inputs = tracing.eviction_inputs(layout.groups[group], device)
        graph = tracing.aten_graph(tracing.export(runner.evict.functions[kind], inputs))
        evictions.append(StoredEviction(group=group, first=first, nodes=writer.write(graph)))
    graphs = StoredGraphs(step=step, blocks=blocks, evictions=evictions)
    (folder / saved.GRAPHS).write_text(graphs.model_dump_json(exclude_defaults=True), "utf-8")
    safetensors.torch.save_file(_apart(writer.weights), folder / saved.WEIGHTS)
    shutil.copymode(folder / saved.GRAPHS, folder / saved.WEIGHTS)  # which would be private


def _apart(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only tensors that are contiguous, and alone in their memory."""
    owners = {x.untyped_storage().data_ptr(): name for name, x in weights.items()}
    return {
        name: x
        if name in owners.values()
        and x.is_contiguous()
        and x.nbytes == x.untyped_storage().nbytes()
        else x.clone(memory_format=torch.contiguous_format)
        for name, x in weights.items()
    }
