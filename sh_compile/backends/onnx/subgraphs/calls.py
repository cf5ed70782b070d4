"""The arguments of a module's call, in the form in which its subgraph takes them."""

import inspect
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.exporters.utils import precompute_export_inputs


class Call(NamedTuple):
    """The tensors that become a subgraph's inputs, and the other arguments, which it fixes."""

    tensors: dict[str, Tensor]
    settings: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """Sort a call's arguments, and add the indices that the module would compute in Python.

        A vision encoder's attention windows are such indices.
        """
        _, *names = inspect.signature(type(module).forward).parameters
        named = dict(zip(names, args, strict=False)) | kwargs
        precompute_export_inputs(module, named)
        tensors = {name: x for name, x in named.items() if torch.is_tensor(x)}
        others = {name: x for name, x in named.items() if name not in tensors and x is not None}
        return cls(tensors, json.loads(json.dumps(others)))
