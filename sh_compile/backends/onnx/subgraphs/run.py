"""Running an export's subgraphs in place of the encoder's modules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ....errors import first_line
from ....frontend.hf.encoder import REDO, Encoder
from ....layout.formats.onnx_manifest import Subgraph
from ..run.sessions import Provider, open_session, without_capture
from .calls import Call
from .nesting import load_nesting


def use_subgraphs(
    encoder: Encoder,
    folder: Path,
    subgraphs: Sequence[Subgraph],
    providers: list[Provider],
    threads: int,
) -> None:
    """Replace the ``forward`` of each exported module by a session of ONNX Runtime."""
    modules = encoder.parts()
    encoder.disable_submodules()
    for subgraph in subgraphs:
        if subgraph.module not in modules:
            raise ValueError(f"in this version of transformers, the model has no {subgraph.module}")
        session = open_session(folder / subgraph.file, without_capture(providers), threads)
        modules[subgraph.module].forward = _Graph(modules[subgraph.module], subgraph, session)


class _Graph:
    """A module's ``forward`` that runs its subgraph, and refuses inputs that it does not fit."""

    def __init__(self, module: nn.Module, subgraph: Subgraph, session: Any) -> None:
        self.module = module
        self.subgraph = subgraph
        self.session = session
        self.nesting = load_nesting(subgraph.results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        subgraph = self.subgraph
        tensors, settings = Call.of(self.module, args, kwargs)
        names = {spec.name for spec in subgraph.inputs}
        changed = {
            n for n in settings | subgraph.settings if settings.get(n) != subgraph.settings.get(n)
        }
        changed |= (tensors.keys() - subgraph.unused) ^ names
        if changed:
            raise self._refusal(f"with another {min(changed)}")
        given = {
            spec.name: tensors[spec.name].to(getattr(torch, spec.dtype)).numpy(force=True)
            for spec in subgraph.inputs
        }
        sizes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items())
        try:
            *outputs, holds = self.session.run(None, given)
        except Exception as error:
            raise self._refusal(f"for other inputs than {sizes} ({first_line(error)})") from error
        if not holds.all():  # the output that `conditions.py` adds
            raise self._refusal(f"on a path that it does not take for {sizes}")
        leaves: list[Any] = list(map(torch.from_numpy, outputs))
        for place in subgraph.absent:
            leaves.insert(place, None)
        return pytree.tree_unflatten(leaves, self.nesting)

    def _refusal(self, how: str) -> ValueError:
        return ValueError(
            f"this input is not supported: {self.subgraph.module} was exported {how}. {REDO}"
        )
