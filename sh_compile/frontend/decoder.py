"""Any model as a function from token ids to logits, on a copy that the compiler may change."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UnsupportedModelError

# A buffer of up to so many elements is copied, in case a forward pass writes to it. A larger one is
# a weight or a table, and is shared.
SMALL_BUFFER = 2**14

CallModel = Callable[[nn.Module, Tensor], Any]


def weight_sharing_copy(model: nn.Module) -> nn.Module:
    """Return a copy in evaluation mode that shares the weights, and has its own attributes."""
    # `deepcopy` takes what is in its memo as copied already. So weights stay shared, and each
    # reference to a module leads to that module's copy.
    memo: dict[int, Any] = {}
    modules = list(model.modules())
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
        own = [*module._parameters.values(), *vars(module).values()]
        large = [b for b in module._buffers.values() if b is not None and b.numel() > SMALL_BUFFER]
        memo |= {
            id(x): _shared(x) for x in own + large if isinstance(x, Tensor) and id(x) not in memo
        }
    for module in modules:
        for name, value in vars(module).items():
            with contextlib.suppress(Exception):  # what cannot be copied, such as a lock, is shared
                value = copy.deepcopy(value, memo)
            vars(memo[id(module)])[name] = value
        memo[id(module)].training = False  # not eval(), which may merge adapters into the weights
    return memo[id(model)]


def _shared(x: Tensor) -> Tensor:
    """Return the tensor, or an alias if it was made in inference mode and cannot be traced."""
    if type(x) not in (Tensor, nn.Parameter) or not x.is_inference():
        return x
    alias = torch.empty(0, dtype=x.dtype, device=x.device)
    alias.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
    return nn.Parameter(alias, x.requires_grad) if isinstance(x, nn.Parameter) else alias


def call_plain(model: nn.Module, tokens: Tensor) -> Any:
    """Call a model on ids, with a mask of ones if its ``forward`` demands one."""
    mask = inspect.signature(model.forward).parameters.get("attention_mask")
    if mask is not None and mask.default is mask.empty:
        return model(tokens, attention_mask=torch.ones_like(tokens))
    return model(tokens)


class Decoder(nn.Module):
    """Any model, as a function from token ids to logits."""

    def __init__(self, model: nn.Module, call: CallModel = call_plain) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, tokens: Tensor) -> Tensor:
        output = self.call(self.model, tokens)
        if isinstance(output, dict) or hasattr(output, "logits"):
            output = output.get("logits") if isinstance(output, dict) else output.logits
        elif isinstance(output, tuple | list) and output:
            output = output[0]
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise UnsupportedModelError(
                type(self.model).__name__,
                "forward",
                "it returns no logits: give a decoder with its language-model head, not an encoder",
            )
        return output


def module_name(path: str) -> str:
    """Return a module's path without the ``model.`` that a ``Decoder`` puts before it."""
    return path.removeprefix("model").removeprefix(".")


def device_of(model: nn.Module) -> torch.device:
    return next((x.device for x in (*model.parameters(), *model.buffers())), torch.device("cpu"))
