"""From the user's model to all that the compiler needs of it: adapt it, then trace it."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from ..errors import UnsupportedModelError
from ..passes import Reader, attribute, read_from_memory
from ..runtime import Weights
from .capture import capture, capture_cell
from .decoder import Decoder
from .hf.adapt import Description, adapt, as_decoder, describe
from .hf.checkpoint import Checkpoint
from .weights import identify


@dataclass(frozen=True)
class Captured:
    description: Description
    graph: fx.GraphModule  # of one whole sequence
    cells: list[fx.GraphModule]  # of its recurrent layers
    weights: Weights
    read: Reader  # gives the graphs' weights, which may be stand-ins
    original: Decoder | None  # to compare with; None if its weights are still in a checkpoint


def capture_model(model: nn.Module, rank_device: torch.device | None = None) -> Captured:
    """A rank of a sharded model names its device, and may then give a model without weights."""
    checkpoint = _checkpoint(model, rank_device)
    model = model if checkpoint is None else checkpoint.model
    original = as_decoder(model)
    description = describe(original.model)
    adapted = adapt(model, description)
    cells = [capture_cell(cell, cell.example, path) for path, cell in adapted.cells.items()]
    graph = capture(adapted.decoder, description.name, adapted.limits)
    weights = identify(_in_use(adapted.decoder, graph, *cells), list(adapted.decoder.buffers()))
    read, at_hand = (read_from_memory, original) if checkpoint is None else (checkpoint.read, None)
    return Captured(description, graph, cells, weights, read, at_hand)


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
