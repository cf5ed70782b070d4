"""Describing a Python value, so that it can be compared later without being kept alive."""

import functools
import itertools
import weakref
import zlib
from collections.abc import Hashable, Iterable, Mapping
from enum import Enum
from types import FunctionType, MethodType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .checksums import has_values

SCALARS = (type(None), int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, Enum)
CONTAINERS = (dict, list, tuple, set, frozenset)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
DEPTH = 8  # of the containers and objects that are looked into

_SERIAL_NUMBERS = WeakIdKeyDictionary()
_NEXT_SERIAL_NUMBER = itertools.count()


def identity(value: object) -> Hashable:
    """Return a number for an object. Unlike ``id``, a later object cannot inherit it."""
    try:
        return _SERIAL_NUMBERS.setdefault(value, next(_NEXT_SERIAL_NUMBER))
    except TypeError:  # it allows no weak reference
        return type(value).__name__, id(value)


def placement(tensor: Tensor) -> Hashable:
    """Return which elements of which memory a tensor is."""
    if not has_values(tensor):
        return identity(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def is_plain(value: object, depth: int = DEPTH) -> bool:
    """Return whether a value is made of scalars and containers alone, and so holds no weight."""
    if isinstance(value, CONTAINERS):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(is_plain(item, depth - 1) for item in items)
    return isinstance(value, SCALARS)


class Describer:
    """Turns values into nested tuples, and notes the tensors, objects and containers in them."""

    def __init__(self, opaque: Mapping[str, object], shared: Iterable[Tensor]) -> None:
        """``opaque`` objects are described by their name alone.

        ``shared`` tensors are those that the captured graph reads in place. They are described by
        their memory, and not by their values.
        """
        self._opaque = {id(x): f"<{name}>" for name, x in opaque.items()}
        self._shared = set(map(placement, shared))
        self._open = set[int]()  # the objects that are being described, against cycles
        self.unshared: list[Tensor] = []  # the other tensors, for the caller to take checksums of
        # All that has been met and can change, by id, for the quick test in `tripwire.py`.
        self.tensors: dict[int, Tensor] = {}
        self.objects: dict[int, object] = {}
        self.plain_containers: dict[int, object] = {}

    def describe(self, value: object, depth: int = DEPTH) -> Hashable:
        """Describe a value. What lies more than ``depth`` levels down is known by identity."""
        if isinstance(value, SCALARS):
            return repr(value)
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, np.ndarray):
            return value.shape, str(value.dtype), zlib.crc32(value.tobytes())
        if isinstance(value, MethodType):  # each lookup makes a new one
            return identity(value.__func__), self.describe(value.__self__, depth)
        if id(value) in self._opaque:
            return self._opaque[id(value)]
        if id(value) in self._open:
            return identity(value)
        if depth <= 0:
            return type(value).__name__ if isinstance(value, CONTAINERS) else identity(value)
        self._open.add(id(value))
        try:
            return self._contents(value, depth - 1)
        finally:
            self._open.remove(id(value))

    def _contents(self, value: object, depth: int) -> Hashable:
        if isinstance(value, CONTAINERS):
            if isinstance(value, dict | list | set) and is_plain(value):
                self.plain_containers[id(value)] = value
            if isinstance(value, set | frozenset):
                return frozenset(self.describe(item, depth) for item in value)
            items = itertools.chain(*value.items()) if isinstance(value, dict) else value
            return tuple(self.describe(item, depth) for item in list(items))
        if isinstance(value, functools.partial):
            arguments = (*value.args, *itertools.chain(*value.keywords.items()))
            return self.describe((value.func, *arguments), depth)
        if isinstance(value, type | FunctionType | ModuleType) or not hasattr(value, "__dict__"):
            return identity(value)
        if type(value).__weakrefoffset__ and not isinstance(value, weakref.ProxyTypes):
            self.objects[id(value)] = value
        fields = dict(vars(value))
        if isinstance(value, nn.Module):  # one that is no submodule, as in a plain list
            fields = {name: x for name, x in fields.items() if name not in MODULE_INTERNALS}
            fields |= {**value._parameters, **value._buffers, **value._modules}
        described = [(name, self.describe(field, depth)) for name, field in fields.items()]
        return identity(type(value)), *described

    def _tensor(self, tensor: Tensor) -> Hashable:
        self.tensors[id(tensor)] = tensor
        place = placement(tensor)
        if place in self._shared:
            return identity(tensor), place
        if not has_values(tensor):
            return identity(tensor)
        self.unshared.append(tensor)
        return tensor.shape, tensor.dtype, tensor.device
