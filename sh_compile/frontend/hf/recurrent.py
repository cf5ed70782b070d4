"""Find the recurrent layers of a hybrid model, such as Mamba's, through transformers' own cache.

Without a cache, such a layer scans the whole sequence, which is slow to trace and says nothing
about its state. With one, its decode step is a plain function of one token and a few tensors. That
function is captured on its own, as a *cell*. In the model's graph, the layer becomes a
``recurrence`` node with the cell's number.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from ...ops.recurrence import RECURRENCE
from ...passes import EXAMPLE_LENGTH
from ..decoder import device_of
from ..patches import quietly

STATES = ("conv_states", "recurrent_states")  # attributes of a layer of transformers' cache
WRITERS = ("update_conv_state", "update_recurrent_state")  # the cache's methods that set those

Place = tuple[int, str, int | None]  # cache layer, attribute, and key if that is a dictionary


@dataclass
class LayerCall:
    """How the model calls a layer. ``arguments`` has positional ones under their numbers."""

    module: nn.Module
    arguments: dict[int | str, Any]

    @property
    def hidden(self) -> int | str:
        """The key of the hidden states among the arguments, which are the first tensor."""
        return next(key for key, value in self.arguments.items() if isinstance(value, Tensor))

    @property
    def cache(self) -> Cache | None:
        return next((x for x in self.arguments.values() if isinstance(x, Cache)), None)


def replace_recurrent_layers(model: nn.Module) -> dict[str, Cell]:
    """Replace the model's recurrent layers by stand-ins, and return their cells by path."""
    stateful = (isinstance(m, nn.Conv1d) or getattr(m, "_is_stateful", 0) for m in model.modules())
    if not any(stateful):
        return {}
    paths = {module: path for path, module in model.named_modules()}
    cells: dict[str, Cell] = {}
    for call in _find_stateful_calls(model):
        try:
            cell = Cell(call)
        except Exception:
            continue  # the layer is traced as it is, and the pass carry_shifts may find its state
        call.module.forward = cell.stand_in(len(cells))
        cells[paths[call.module]] = cell
    return cells


def _find_stateful_calls(model: nn.Module) -> list[LayerCall]:
    """Run the model with its cache, and see which modules write recurrent state to it."""
    running: list[LayerCall] = []
    found: dict[nn.Module, LayerCall] = {}

    def watched(write: Callable[..., Any]) -> Callable[..., Any]:
        def note_writer(*args: Any, **kwargs: Any) -> Any:
            found.setdefault(running[-1].module, running[-1])
            return write(*args, **kwargs)

        return note_writer

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(LayerCall(module, {**dict(enumerate(args)), **kwargs}))  # type: ignore[dict-item]
        if (cache := running[-1].cache) is not None:
            for writer in WRITERS:
                if hasattr(cache, writer) and writer not in vars(cache):
                    setattr(cache, writer, watched(getattr(cache, writer)))

    def leave(*_: object) -> None:
        running.pop()

    hooks = [m.register_forward_pre_hook(enter, with_kwargs=True) for m in model.modules()]
    hooks += [m.register_forward_hook(leave) for m in model.modules()]
    try:
        with torch.no_grad(), quietly():
            model(torch.ones(1, 2, dtype=torch.int64, device=device_of(model)), use_cache=True)
    except Exception:
        return []  # no usable cache: capture will meet the layers as they are, and judge them
    finally:
        for hook in hooks:
            hook.remove()
    nested = {inner for module in found for inner in module.modules() if inner is not module}
    return [call for module, call in found.items() if module not in nested]


def _states(cache: Cache) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}
    for number, layer in enumerate(cache.layers):
        for attribute in STATES:
            held = getattr(layer, attribute, None)
            for key, tensor in held.items() if isinstance(held, dict) else [(None, held)]:
                if tensor is not None:
                    found[number, attribute, key] = tensor
    return found


def _with_states(cache: Cache, states: dict[Place, Tensor]) -> Cache:
    """Return a copy of a used cache that holds these states, and shares nothing that changes."""
    cache = copy.copy(cache)
    for writer in WRITERS:
        vars(cache).pop(writer, None)
    cache.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in cache.layers:
        for name, value in vars(layer).items():
            if isinstance(value, dict):
                vars(layer)[name] = dict(value)
            elif isinstance(value, Tensor) and value.ndim == 0:  # a token counter
                vars(layer)[name] = torch.ones((), dtype=value.dtype, device=value.device)
    for (number, attribute, key), tensor in states.items():
        if key is None:
            setattr(cache.layers[number], attribute, tensor.clone())
        else:
            getattr(cache.layers[number], attribute)[key] = tensor.clone()
    return cache


class Cell(nn.Module):
    """A layer's decode step, ``(x [B, 1, W], state) -> (y, *new state)``."""

    def __init__(self, call: LayerCall) -> None:
        super().__init__()
        self.model = call.module
        self.call = call
        self.own_forward = call.module.forward  # the module itself will get a stand-in
        hidden = call.arguments[call.hidden]
        x = hidden.new_ones(EXAMPLE_LENGTH, 1, hidden.shape[2])
        # The layer's own state is whatever a step changes. A state of zeros might stay zero.
        every = {
            place: tensor.new_full((len(x), *tensor.shape[1:]), 0.5)
            for place, tensor in _states(call.cache).items()
        }
        with torch.no_grad(), quietly():
            self.output, cache = self._run(x, every)
        after = _states(cache)
        self.places = [p for p, tensor in every.items() if not torch.equal(tensor, after[p])]
        self.example = x, tuple(every[p] for p in self.places)
        parts = self.output if isinstance(self.output, tuple) else (self.output,)
        one_for_each = parts[0].shape[:-1] == x.shape[:-1] and all(p is None for p in parts[1:])
        if not self.places or not one_for_each:
            raise ValueError("it does not map one vector for each token to another")

    def _run(self, x: Tensor, states: dict[Place, Tensor]) -> tuple[Any, Cache]:
        """Run the layer on one token a row, from these states. Return its output and cache."""
        cache = _with_states(self.call.cache, states)
        arguments = dict(self.call.arguments)
        for key, value in self.call.arguments.items():
            if isinstance(value, Cache):
                arguments[key] = cache
            elif isinstance(value, Tensor):
                # A mask or positions. If the layer needs one, the numerical verifier refuses it.
                arguments[key] = None
        arguments[self.call.hidden] = x
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        keywords = {key: value for key, value in arguments.items() if isinstance(key, str)}
        return self.own_forward(*args, **keywords), cache

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        output, cache = self._run(x, dict(zip(self.places, state, strict=True)))
        after = _states(cache)
        return output[0] if isinstance(output, tuple) else output, *(after[p] for p in self.places)

    def stand_in(self, number: int) -> Callable[..., Any]:
        """Return what to call in place of the layer while the rest of the model is captured."""
        key = self.call.hidden
        output = self.output
        like = output[0] if isinstance(output, tuple) else output

        def forward(*args: Any, **kwargs: Any) -> Any:
            x = args[key] if isinstance(key, int) else kwargs[key]
            y = RECURRENCE(x, number, like.shape[2], like.dtype)
            return (y, *output[1:]) if isinstance(output, tuple) else y

        return forward
