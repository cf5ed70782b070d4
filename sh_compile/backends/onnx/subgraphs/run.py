"""Puts an export's graphs in the place of a front's modules."""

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


def use_subgraphs(
    encoder: Encoder,
    folder: Path,
    parts: Sequence[Subgraph],
    providers: list[Provider],
    threads: int,
) -> None:
    modules = encoder.parts()
    encoder.disable_submodules()
    for part in parts:
        if part.module not in modules:
            raise ValueError(f"in this version of transformers, the model has no {part.module}")
        session = open_session(folder / part.file, without_capture(providers), threads)
        modules[part.module].forward = _Graph(modules[part.module], part, session)


class _Graph:
    def __init__(self, module: nn.Module, part: Subgraph, session: Any) -> None:
        self.module = module
        self.part = part
        self.session = session
        self.nesting = pytree.treespec_loads(part.results)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        part = self.part
        tensors, settings = Call.of(self.module, args, kwargs)
        names = {port.name for port in part.inputs}
        changed = {n for n in settings | part.settings if settings.get(n) != part.settings.get(n)}
        if changed := changed | ((tensors.keys() - part.unused) ^ names):
            raise self._refusal(f"with another {min(changed)}")
        given = {
            port.name: tensors[port.name].to(getattr(torch, port.dtype)).numpy(force=True)
            for port in part.inputs
        }
        sizes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items())
        try:
            *outputs, holds = self.session.run(None, given)
        except Exception as error:
            raise self._refusal(f"for other inputs than {sizes} ({first_line(error)})") from error
        if not holds.all():
            raise self._refusal(f"on a path that it does not take for {sizes}")
        leaves: list[Any] = list(map(torch.from_numpy, outputs))
        for place in part.absent:
            leaves.insert(place, None)
        return pytree.tree_unflatten(leaves, self.nesting)

    def _refusal(self, how: str) -> ValueError:
        return ValueError(
            f"this input is not supported: {self.part.module} was exported {how}. {REDO}"
        )
