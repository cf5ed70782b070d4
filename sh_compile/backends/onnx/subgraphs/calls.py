"""A call of a module, in the form in which its graph takes it."""

import inspect
import json
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.exporters.utils import precompute_export_inputs


class Call(NamedTuple):
    tensors: dict[str, Tensor]
    settings: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        """With the indices that the module would work out in Python, such as of its windows."""
        _, *names = inspect.signature(type(module).forward).parameters
        named = dict(zip(names, args, strict=False)) | kwargs
        precompute_export_inputs(module, named)
        tensors = {name: x for name, x in named.items() if torch.is_tensor(x)}
        others = {name: x for name, x in named.items() if name not in tensors and x is not None}
        return cls(tensors, json.loads(json.dumps(others)))
