"""Capture the recurrent layers of a hybrid through transformers' own cache.

Without a cache, such a layer scans the whole sequence, which is slow to trace and says nothing
about its state. With one, its decode step is a plain function of one token and a few tensors. That
step is captured as a *cell*, and the layer is replaced by a ``recurrence`` node that names it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim
from transformers import Cache

from ..capture import EXAMPLE_LENGTH, device_of, export, quietly, to_graph_module
from ..errors import UnsupportedModelError, first_line
from ..ops.recurrence import recurrence

STATES = ("conv_states", "recurrent_states")
WRITERS = ("update_conv_state", "update_recurrent_state")

Place = tuple[int, str, int | None]  # cache layer, attribute, and key if that is a dictionary


@dataclass
class Call:
    """How the model calls a layer. ``arguments`` has positional ones under their numbers."""

    module: nn.Module
    arguments: dict[int | str, Any]

    @property
    def hidden(self) -> int | str:
        return next(key for key, value in self.arguments.items() if isinstance(value, Tensor))

    @property
    def cache(self) -> Cache | None:
        return next((x for x in self.arguments.values() if isinstance(x, Cache)), None)


def capture_recurrent_layers(model: nn.Module, name: str) -> list[fx.GraphModule]:
    """Replace the model's recurrent layers by nodes, and return the cells that they name."""
    if not any(isinstance(m, nn.Conv1d) for m in model.modules()) and not _declares_state(model):
        return []
    paths = {module: path for path, module in model.named_modules()}
    cells: list[fx.GraphModule] = []
    for call in _find_stateful_calls(model):
        path = paths[call.module]
        try:
            cell = Cell(call)
        except Exception as error:
            reason = f"its state cannot be carried on its own ({first_line(error)})"
            raise UnsupportedModelError(path, "forward", reason) from error
        shapes = ({0: Dim.DYNAMIC}, tuple({0: Dim.DYNAMIC} for _ in cell.places))
        cells.append(to_graph_module(export(cell, cell.example, shapes, path), path))
        cells[-1].meta["fake_mode"] = next(iter(cells[-1].graph.nodes)).meta["val"].fake_mode
        call.module.forward = cell.stand_in(len(cells) - 1)
    return cells


def _declares_state(model: nn.Module) -> bool:
    return any(getattr(m, "_is_stateful", False) for m in model.modules())


def _find_stateful_calls(model: nn.Module) -> list[Call]:
    """Run the model with its cache, and see which modules write recurrent state to it."""
    running: list[Call] = []
    found: dict[nn.Module, Call] = {}

    def watched(write: Callable[..., Any]) -> Callable[..., Any]:
        def note_writer(*args: Any, **kwargs: Any) -> Any:
            found.setdefault(running[-1].module, running[-1])
            return write(*args, **kwargs)

        return note_writer

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(Call(module, {**dict(enumerate(args)), **kwargs}))  # type: ignore[dict-item]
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
    """A copy of a used cache that holds the given tensors, and shares nothing that changes."""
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

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.module, call
        hidden = call.arguments[call.hidden]
        x = hidden.new_ones(EXAMPLE_LENGTH, 1, hidden.shape[2])
        # The layer's own state is whatever a step changes.
        every = {p: t.new_full((len(x), *t.shape[1:]), 0.5) for p, t in _states(call.cache).items()}
        with torch.no_grad(), quietly():
            self.output, cache = self._run(x, every)
        after = _states(cache)
        self.places = [p for p, tensor in every.items() if not torch.equal(tensor, after[p])]
        self.example = x, tuple(every[p] for p in self.places)
        parts = self.output if isinstance(self.output, tuple) else (self.output,)
        if (
            not self.places
            or parts[0].shape[:-1] != x.shape[:-1]
            or any(p is not None for p in parts[1:])
        ):
            raise ValueError("it does not map one vector for each token to another")

    def _run(self, x: Tensor, states: dict[Place, Tensor]) -> tuple[Any, Cache]:
        cache = _with_states(self.call.cache, states)
        # Other tensors are masks and positions. verify_numerics shows that none was needed.
        arguments = {
            key: cache if isinstance(value, Cache) else None if isinstance(value, Tensor) else value
            for key, value in self.call.arguments.items()
        } | {self.call.hidden: x}
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        return self.model(
            *args, **{k: v for k, v in arguments.items() if isinstance(k, str)}
        ), cache

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        output, cache = self._run(x, dict(zip(self.places, state, strict=True)))
        after = _states(cache)
        return output[0] if isinstance(output, tuple) else output, *(after[p] for p in self.places)

    def stand_in(self, number: int) -> Callable[..., Any]:
        """What to call in place of the layer while the rest of the model is captured."""
        key, output = self.call.hidden, self.output
        like = output[0] if isinstance(output, tuple) else output

        def forward(*args: Any, **kwargs: Any) -> Any:
            x = args[key] if isinstance(key, int) else kwargs[key]
            y = recurrence(x, number, like.shape[2], like.dtype)
            return (y, *output[1:]) if isinstance(output, tuple) else y

        return forward
