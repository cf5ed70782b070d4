"""From the user's model to all that the compiler needs of it: adapt it, then trace it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from ..errors import HOW_TO_CALL, UnsupportedModelError, first_line
from ..passes import EXAMPLE_LENGTH, Reader, attribute, read_from_memory
from ..runtime import Weights
from . import lines
from .capture import capture, capture_cell
from .decoder import CallModel, Decoder, device_of
from .hf.adapt import Adapted, Description, adapt, as_decoder, describe, own_generation
from .hf.checkpoint import Checkpoint
from .patches import quietly
from .rows import UntracedError, trace_rows
from .tracing import Tracing
from .weights import identify


class Traces(NamedTuple):
    graph: fx.GraphModule  # of one whole sequence
    rows: fx.GraphModule | str  # of a batch, or why there is none


@dataclass(frozen=True)
class Captured:
    description: Description
    traces: Traces
    cells: list[fx.GraphModule]  # of its recurrent layers
    weights: Weights
    read: Reader  # gives the graphs' weights, which may be stand-ins
    original: Decoder | None  # to compare with; None if its weights are still in a checkpoint
    doubts: tuple[str, ...]  # what capture had to take on trust
    asked: frozenset[Tensor]  # the constants whose values decided the model's path
    trace: Callable[[int], Traces]  # again, on an example of another length


def capture_model(
    model: nn.Module, rank_device: torch.device | None = None, call: CallModel | None = None
) -> Captured:
    """A rank of a sharded model names its device, and may then give a model without weights."""
    checkpoint = _checkpoint(model, rank_device)
    model = model if checkpoint is None else checkpoint.model
    original = as_decoder(model, call)
    description = describe(original.model)
    adapted = adapt(model, description, call)
    generates = list(own_generation(adapted.decoder.model))
    cells = [capture_cell(cell, cell.example, path) for path, cell in adapted.cells.items()]
    tracing = Tracing(adapted.decoder)
    name = description.name
    graph = _capture(tracing, adapted, name, original if checkpoint is None else None)
    weights = identify(_in_use(adapted.decoder, graph, *cells), list(adapted.decoder.buffers()))
    asked = frozenset(tracing.questions.asked if tracing.questions else ())
    rows = _rows(tracing.decoder, name)  # last: it may leave fakes
    read, at_hand = (read_from_memory, original) if checkpoint is None else (checkpoint.read, None)

    def trace(length: int) -> Traces:
        anew = adapt(model, description, call)
        decoder = Tracing(anew.decoder).decoder
        return Traces(capture(decoder, name, anew.limits, length), _rows(decoder, name, length))

    traces = Traces(graph, rows)
    doubts = (*tracing.doubts, *generates)
    return Captured(description, traces, cells, weights, read, at_hand, doubts, asked, trace)


def _capture(
    tracing: Tracing, adapted: Adapted, name: str, original: Decoder | None
) -> fx.GraphModule:
    while True:
        try:
            return capture(tracing.decoder, name, adapted.limits)
        except UnsupportedModelError as error:
            if not tracing.fall_back(error):
                if original is not None and error.operation == "torch.export":
                    _check_call(original, name)
                raise


def _check_call(original: Decoder, name: str) -> None:
    """A trace may fail only because the call itself does."""
    tokens = torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.int64, device=device_of(original))
    try:
        with torch.no_grad(), quietly():
            original(tokens)
    except Exception as error:
        reason = (
            f"it fails on ids of shape {list(tokens.shape)} ({first_line(error)}). {HOW_TO_CALL}"
        )
        raise UnsupportedModelError(name, "forward", reason, lines.of_error(error)) from error


def _rows(decoder: Decoder, name: str, length: int = EXAMPLE_LENGTH) -> fx.GraphModule | str:
    try:
        return trace_rows(decoder, name, length)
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
