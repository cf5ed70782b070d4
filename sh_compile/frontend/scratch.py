"""Undoing what a traced forward pass stores for later calls, such as a mask made on first use.

A trace would leave fake tensors in those places, on which the next trace fails. Global variables
and classes are shared with the user's own model, which would then fail too.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor

DEPTH = 3  # how far below a module or a global variable containers are followed
LARGEST = 10_000  # entries; a larger container is a data set or a vocabulary
TRACED = FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool
LIBRARIES = "torch", "transformers", "builtins", "sh_compile", "logging"


class Assignment(NamedTuple):
    """An attribute of a module that the forward pass has set."""

    path: str  # with the attribute's name as its last part
    replaces_buffer: bool  # whether a buffer of the same dtype was there before


@contextlib.contextmanager
def restored(model: nn.Module, assigned: set[Assignment]) -> Iterator[None]:
    """Undo what a traced call stores, and note in ``assigned`` which attributes it has set."""
    modules = dict(model.named_modules())
    before = {path: _attributes(module) for path, module in modules.items()}
    own = [_Snapshot(part) for m in modules.values() for part in (vars(m), m._buffers)]
    roots = [value for module in modules.values() for value in vars(module).values()]
    shared = [_Snapshot(x) for x in _containers([*roots, *_namespaces(model)])]
    try:
        yield
    finally:
        for path, module in modules.items():
            assigned.update(_assignments(path, module, before[path]))
        for snapshot in own:
            snapshot.restore()
        # Another thread may have changed these for its own reasons, so only a trace's are undone.
        for snapshot in shared:
            if snapshot.has_gained_traced_values():
                snapshot.restore()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {**vars(module), **module._buffers}


def _assignments(path: str, module: nn.Module, before: dict[str, Any]) -> Iterator[Assignment]:
    for name, new in _attributes(module).items():
        if name not in before or new is not before[name]:
            old: Any = before.get(name)
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            is_alike = are_tensors and old.dtype == new.dtype  # a mere cast keeps no state
            yield Assignment(f"{path}.{name}".lstrip("."), is_alike and name in module._buffers)


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in LIBRARIES


def _namespaces(model: nn.Module) -> Iterator[object]:
    """Yield the model's own classes, and the global variables of their methods."""
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if not _is_library(kind):
            yield kind
            yield from (x.__globals__ for x in vars(kind).values() if inspect.isfunction(x))


def _containers(roots: list[Any]) -> list[Any]:
    """Return the lists, dictionaries, classes and plain objects within ``DEPTH`` of the roots."""
    found: dict[int, Any] = {}
    for _ in range(DEPTH):
        new = {id(x): x for x in roots if id(x) not in found and _is_container(x)}
        found |= new
        roots = [value for x in new.values() for value in _entries(x).values()]
    return list(found.values())


def _is_container(x: object) -> bool:
    kind = type(x)  # and not isinstance, which would ask a lazy proxy for its class
    if issubclass(kind, dict | list):
        return len(x) <= LARGEST  # type: ignore[arg-type]
    if issubclass(kind, type):
        return not _is_library(x)  # type: ignore[arg-type]
    has_attributes = kind.__dictoffset__ != 0
    return has_attributes and not issubclass(kind, nn.Module) and not _is_library(kind)


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(dict.items(container))  # a subclass may load its entries lazily
    return dict(enumerate(container)) if isinstance(container, list) else dict(vars(container))


def _is_traced(x: object) -> bool:
    if type(x) in (tuple, list):
        return any(map(_is_traced, x))  # type: ignore[call-overload]
    return issubclass(type(x), TRACED)


class _Snapshot:
    """The entries that a container has now."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.entries = _entries(container)

    def _changed(self) -> dict[Any, Any]:
        now = _entries(self.container)
        return {k: x for k, x in now.items() if k not in self.entries or x is not self.entries[k]}

    def has_gained_traced_values(self) -> bool:
        return any(map(_is_traced, self._changed().values()))

    def restore(self) -> None:
        container = self.container
        if isinstance(container, list):
            container[:] = self.entries.values()
        elif isinstance(container, type):
            for name in self._changed():
                if name in self.entries:
                    setattr(container, name, self.entries[name])
                else:
                    delattr(container, name)
        else:
            mapping = container if isinstance(container, dict) else vars(container)
            for key in self._changed().keys() - self.entries.keys():
                del mapping[key]
            mapping.update(self.entries)
