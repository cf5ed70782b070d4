"""Exporting the modules that an encoder calls on an example, with torch's own exporter."""

import contextlib
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as tracing_config
from torch.utils import _pytree as pytree

from ....frontend.decoder import weight_sharing_copy
from ....frontend.hf.encoder import Encoder, Inputs
from ....frontend.patches import tracing
from ....layout.formats.onnx_manifest import Subgraph
from ..export.builder import OPSET
from ..export.convert import spec_of
from .calls import Call
from .conditions import add_conditions
from .packed import use_packed_attention


def export_subgraphs(folder: Path, encoder: Encoder, example: Inputs) -> list[Subgraph]:
    """Write an ONNX file for each outermost module that the example reaches."""
    modules = encoder.parts()
    return [
        _export(folder, name, modules[name], call)
        for name, call in _outermost_calls(encoder, example).items()
    ]


def _outermost_calls(encoder: Encoder, example: Inputs) -> dict[str, Call]:
    calls = dict[str, Call]()
    running = list[nn.Module]()
    names = {module: name for name, module in encoder.parts().items()}

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not running:
            calls.setdefault(names[module], Call.of(module, args, kwargs))
        running.append(module)

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        encoder.results(example)
    return calls


def _export(folder: Path, name: str, module: nn.Module, call: Call) -> Subgraph:
    program, results = _trace(weight_sharing_copy(module), call)
    traced = program.graph.find_nodes(op="placeholder")[-len(call.tensors) :]
    exported = torch.onnx.export(
        program, input_names=list(call.tensors), opset_version=OPSET, verbose=False
    )
    assert exported is not None
    inputs = exported.model.graph.inputs
    fakes = {x: node.meta["val"] for x, node in zip(inputs, traced, strict=True)}
    add_conditions(exported.model, fakes)  # which may read the sizes of an input that is unused
    used = [x for x in inputs if x.uses()]
    inputs[:] = used
    ClearMetadataAndDocStringPass()(exported.model)  # metadata has paths of the user's machine
    file = f"{name.removeprefix('model.')}.onnx"
    ir.save(exported.model, folder / file, external_data=f"{file}.data")
    leaves, nesting = pytree.tree_flatten(results)
    return Subgraph(
        module=name,
        file=file,
        inputs=list(map(spec_of, used)),
        unused=sorted(call.tensors.keys() - {x.name for x in used}),
        settings=call.settings,
        results=pytree.treespec_dumps(nesting),
        absent=[number for number, leaf in enumerate(leaves) if leaf is None],
    )


@torch.no_grad()
def _trace(module: nn.Module, call: Call) -> tuple[ExportedProgram, Any]:
    """Return a program from tensors to tensors, and the module's results as it nests them."""
    results = []
    if "cu_seqlens" in call.tensors:
        use_packed_attention(module)

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module
            self.training = False

        def forward(self, *tensors: Tensor) -> list[Tensor]:
            given = dict(zip(call.tensors, tensors, strict=True))
            results.append(self.module(**given, **call.settings))
            return [x for x in pytree.tree_leaves(results[-1]) if x is not None]

    tensors = tuple(x.clone(memory_format=torch.contiguous_format) for x in call.tensors.values())
    shapes = tuple(dict.fromkeys(range(x.ndim), Dim.AUTO) for x in tensors)
    # Without this, an example of one image would fix the number of images.
    with tracing(), tracing_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(Flat(), tensors, dynamic_shapes=(shapes,)), results[-1]
