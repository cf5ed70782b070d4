"""From the user's model to all that the compiler needs of it: adapt it, then trace it."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from ..errors import UnsupportedModelError
from ..passes import Reader, attribute, read_from_memory
from ..runtime import Weights
from .capture import capture, capture_cell, no_fast_path
from .compiling import Answer
from .decoder import Decoder
from .hf.adapt import Adapted, Description, adapt, as_decoder, describe
from .hf.checkpoint import Checkpoint
from .rows import UntracedError, trace_rows
from .weights import identify


@dataclass(frozen=True)
class Captured:
    description: Description
    graph: fx.GraphModule  # of one whole sequence
    cells: list[fx.GraphModule]  # of its recurrent layers
    weights: Weights
    read: Reader  # gives the graphs' weights, which may be stand-ins
    original: Decoder | None  # to compare with; None if its weights are still in a checkpoint
    rows: fx.GraphModule | str  # the trace of a batch, or why there is none
    for_compilers: bool  # whether the graph is a path that the model takes only for a compiler


def capture_model(model: nn.Module, rank_device: torch.device | None = None) -> Captured:
    """A rank of a sharded model names its device, and may then give a model without weights."""
    checkpoint = _checkpoint(model, rank_device)
    model = model if checkpoint is None else checkpoint.model
    original = as_decoder(model)
    description = describe(original.model)
    adapted = adapt(model, description)
    cells = [capture_cell(cell, cell.example, path) for path, cell in adapted.cells.items()]
    graph = _capture(adapted, description.name, answer := Answer())
    weights = identify(_in_use(adapted.decoder, graph, *cells), list(adapted.decoder.buffers()))
    rows = _rows(answer.given_by(adapted.decoder), description.name)  # last: it may leave fakes
    read, at_hand = (read_from_memory, original) if checkpoint is None else (checkpoint.read, None)
    return Captured(description, graph, cells, weights, read, at_hand, rows, answer.admits)


def _capture(adapted: Adapted, name: str, answer: Answer) -> fx.GraphModule:
    try:
        return capture(answer.given_by(adapted.decoder), name, adapted.limits)
    except UnsupportedModelError:
        if answer.admits or not answer.was_asked:
            raise
    answer.admits = True
    return _capture(adapted, name, answer)


def _rows(decoder: Decoder, name: str) -> fx.GraphModule | str:
    try:
        with no_fast_path():
            return trace_rows(decoder, name)
    except UntracedError as error:
        return str(error)


def _in_use(model: nn.Module, *graphs: fx.GraphModule) -> list[Tensor]:
    """The parameters that the graphs read, which leaves out adapters that are switched off."""
    reads = [(gm, n) for gm in graphs for n in gm.graph.find_nodes(op="get_attr") if n.users]
    used = {attribute(*read).data_ptr() for read in reads}
    return [p for p in model.parameters() if type(p) is not nn.Parameter or p.data_ptr() in used]


def _checkpoint(model: nn.Module, device: torch.device | None) -> Checkpoint | None:
    """Where to read the weights from, if the model has none."""
    weights = list(model.parameters()) if isinstance(model, nn.Module) else []
    if not weights or not all(weight.is_meta for weight in weights):
        return None
    if device is None:
        raise UnsupportedModelError(
            type(model).__name__,
            "device_map",
            "its weights are on the meta device or offloaded. Load it onto one device, or shard it "
            "with transform(model, mesh=mesh) or --tensor-parallel",
        )
    return Checkpoint(model, device)
