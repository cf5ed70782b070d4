"""The way into the frontend: adapt a copy of the user's model, and trace it."""

from dataclasses import dataclass

import torch
from torch import Tensor, fx, nn

from ..errors import UnsupportedModelError
from ..passes import Reader, attribute, read_from_memory
from ..runtime import Weights
from .capture import capture_cell
from .decoder import CallModel, Decoder
from .hf.adapt import Description, adapt, as_decoder, describe
from .hf.checkpoint import Checkpoint
from .tracer import Path, Tracer
from .weights import identify


@dataclass(frozen=True)
class Captured:
    """A model as graphs, with what the compiler needs to know beside them."""

    description: Description
    path: Path  # the graph of what the model does on a short sequence
    cells: list[fx.GraphModule]  # each recurrent layer's graph for one token
    weights: Weights  # gives the fingerprint by which a saved cache knows the model
    read: Reader  # loads a weight, where the graphs hold stand-ins for those of a checkpoint
    original: Decoder | None  # to compare with; None if its weights are still in a checkpoint
    tracer: Tracer  # traces other lengths, and proves that a graph holds for any batch

    @property
    def asked(self) -> frozenset[Tensor]:
        """The model's tensors whose values its Python code has read to choose its path."""
        return self.tracer.asked


def capture_model(
    model: nn.Module, rank_device: torch.device | None = None, call: CallModel | None = None
) -> Captured:
    """Adapt a copy of the model and export it.

    A rank of a sharded model gives ``rank_device``. Its model may then be on the meta device, and
    the weights are read from the checkpoint later. ``call`` is the user's way to call the model.
    """
    checkpoint = _checkpoint(model, rank_device)
    model = model if checkpoint is None else checkpoint.model
    original = as_decoder(model, call)
    description = describe(original.model)
    adapted = adapt(model, description, call)
    cells = [capture_cell(cell, cell.example, path) for path, cell in adapted.cells.items()]
    runnable = original if checkpoint is None else None
    tracer = Tracer(adapted.decoder, description.name, adapted.limits, runnable)
    path = tracer.trace_first()
    in_use = _in_use(adapted.decoder, path.graph, *cells)
    return Captured(
        description=description,
        path=path,
        cells=cells,
        weights=identify(in_use, list(adapted.decoder.buffers())),
        read=read_from_memory if checkpoint is None else checkpoint.read,
        original=runnable,
        tracer=tracer,
    )


def _in_use(model: nn.Module, *graphs: fx.GraphModule) -> list[Tensor]:
    """Return the parameters that the graphs read, without adapters that are switched off."""
    reads = [(gm, n) for gm in graphs for n in gm.graph.find_nodes(op="get_attr") if n.users]
    used = {attribute(*read).data_ptr() for read in reads}
    return [p for p in model.parameters() if type(p) is not nn.Parameter or p.data_ptr() in used]


def _checkpoint(model: nn.Module, device: torch.device | None) -> Checkpoint | None:
    """Return the checkpoint to read the weights from, if the model has none."""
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
