"""A snapshot: a description of everything in a model that can decide its logits.

It covers each module's class, parameters, buffers, submodules, attributes and forward hooks, the
transformers configs, torch's global hooks, and the variables that the model's own functions read.
``watch.py`` compares snapshots, to notice that a model has changed since it was captured.

A tensor is *shared* if the captured graph reads the same memory, and so follows edits to its
values. A *tripwire* is the quick test that says when a new snapshot is due (``tripwire.py``).
"""

import enum
import weakref
from argparse import Namespace
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from types import CodeType, MethodType, SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..hf import bookkeeping
from .checksums import checksums
from .code import ForwardCode, variables
from .tripwire import HOOK_TABLES, Tripwire
from .values import CONTAINERS, DEPTH, MODULE_INTERNALS, SCALARS, Describer, identity

GLOBAL_HOOK_TABLES = ("_global_forward_pre_hooks", "_global_forward_hooks")


class Kind(enum.Enum):
    """What a place holds, which decides how a difference there is judged."""

    STRUCTURE = enum.auto()  # a parameter, a submodule, a class, a hook or a function
    ATTRIBUTE = enum.auto()  # a module's buffer or other attribute
    SETTING = enum.auto()  # a field of a config
    VARIABLE = enum.auto()  # a class attribute, a global or closure variable, or a hook's state


class Place(NamedTuple):
    """Where a value is kept."""

    owner: Hashable  # the identity of the module, config, class or function
    path: str  # of the owner, for messages
    name: str

    def __str__(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")


class Entry(NamedTuple):
    """The value at a place. Two entries are equal if the values are."""

    kind: Kind
    form: Hashable  # the value as nested tuples, without its tensors' contents
    checksums: tuple[int, ...]  # of the value's tensors that are not shared
    is_tensor: bool
    is_collection: bool  # a container or object outside the modules, or a dict of tensors


class Snapshot(NamedTuple):
    """The state of a model at one moment."""

    entries: dict[Place, Entry]
    owners: frozenset[Hashable]  # the identities of the owners that were still alive
    shared_values: int  # a checksum of the tensors that the graph shares

    def differences(self, earlier: "Snapshot") -> list[Place]:
        """Return the places that have changed. Those of an owner that was freed do not count."""
        places = (place for place in earlier.entries | self.entries if place.owner in self.owners)
        return [place for place in places if earlier.entries.get(place) != self.entries.get(place)]


class ModelReader:
    """Takes snapshots of one model, without keeping any part of it alive."""

    def __init__(self, model: nn.Module, shared: Sequence[Tensor], call: object) -> None:
        """The graph reads the ``shared`` tensors where they lie, and so follows edits to them."""
        modules = dict(model.named_modules())
        hooks = [hook for module in modules.values() for hook in _hooks(module, HOOK_TABLES)]
        hooks += _hooks(torch.nn.modules.module, GLOBAL_HOOK_TABLES)
        self.code = ForwardCode(modules.values(), [*hooks, call])
        self._shared = shared
        self._modules = weakref.WeakValueDictionary(modules)
        self._configs = weakref.WeakValueDictionary(bookkeeping.configs_in(modules))

    def read(self) -> tuple[Snapshot, Tripwire]:
        """Describe the model as it is now, and arm a tripwire that tells when to do so again."""
        modules = dict(self._modules)
        configs = dict(self._configs)
        describer = Describer(modules | configs, self._shared)
        owners = set[Hashable]()
        entries = dict[Place, Entry]()
        tensors_at = dict[Place, slice]()
        for owner, path, values in self._owners(modules, configs):
            key = identity(owner)
            owners.add(key)
            for name, kind, value, depth in values:
                first = len(describer.unshared)
                place = Place(key, path, name)
                entries[place] = Entry(
                    kind=kind,
                    form=describer.describe(value, depth),
                    checksums=(),
                    is_tensor=isinstance(value, Tensor),
                    is_collection=_is_collection(kind, value),
                )
                if len(describer.unshared) > first:
                    tensors_at[place] = slice(first, len(describer.unshared))

        # Armed before the values are read, so that an edit by another thread is not lost.
        tripwire = Tripwire(
            objects=[*modules.values(), *configs.values(), *describer.objects.values()],
            tensors=list((describer.tensors | {id(x): x for x in self._shared}).values()),
            plain_containers=list(describer.plain_containers.values()),
        )
        sums = checksums([*describer.unshared, *self._shared])
        for place, numbers in tensors_at.items():
            entries[place] = entries[place]._replace(checksums=tuple(sums[numbers]))
        shared_values = hash(tuple(sums[len(describer.unshared) :]))
        return Snapshot(entries, frozenset(owners), shared_values), tripwire

    def _owners(
        self, modules: dict[str, nn.Module], configs: dict[str, object]
    ) -> Iterator[tuple[object, str, Iterator["_Value"]]]:
        """Yield each module, config, class and function, with its path and the values it holds."""
        for path, module in modules.items():
            yield module, path, self._in_module(module)
        for path, config in configs.items():
            fields = list(vars(config).items())
            yield config, path, (_Value(name, Kind.SETTING, x, DEPTH) for name, x in fields)
        if not modules:  # the model has been deleted, and its code is no longer anyone's
            return
        yield nn.Module, "torch", _in_hooks(torch.nn.modules.module, GLOBAL_HOOK_TABLES)
        for kind in self.code.classes:
            members = {name: x for name, x in vars(kind).items() if name in self.code.mentioned}
            yield kind, kind.__name__, _in_variables(members)
        for function in filter(None, (reference() for reference in self.code.functions)):
            used = variables(function) | {"__code__": function.__code__}
            yield function, f"{function.__qualname__}()", _in_variables(used)

    def _in_module(self, module: nn.Module) -> Iterator["_Value"]:
        yield _Value("__class__", Kind.STRUCTURE, type(module), depth=0)
        for name, member in {**module._parameters, **module._modules}.items():
            yield _Value(name, Kind.STRUCTURE, member, depth=0)
        if len(module._modules) > 1:  # their order counts, as in nn.Sequential
            yield _Value("children()", Kind.STRUCTURE, " ".join(module._modules), depth=0)
        yield from _in_hooks(module, HOOK_TABLES)
        attributes = bookkeeping.without_traces_of_use(module, {**vars(module), **module._buffers})
        for name in sorted(attributes.keys() - MODULE_INTERNALS):
            value = attributes[name]
            if _is_own_method(module, name, value):
                continue
            if name == "forward":
                yield _Value(name, Kind.STRUCTURE, value, DEPTH)
            elif name in self.code.mentioned:
                yield _Value(name, Kind.ATTRIBUTE, value, DEPTH)
            else:  # such as a tokenizer or a trainer, which is not worth looking into
                yield _Value(name, Kind.ATTRIBUTE, value, depth=0)


class _Value(NamedTuple):
    name: str
    kind: Kind
    value: object
    depth: int  # how many levels of containers and objects within the value are described


def _hooks(owner: object, tables: Sequence[str]) -> list[object]:
    found = (hook for table in tables for hook in list(getattr(owner, table).values()))
    return [hook for hook in found if not bookkeeping.is_own_hook(hook)]


def _in_hooks(owner: object, tables: Sequence[str]) -> Iterator[_Value]:
    for table in (table for table in tables if getattr(owner, table)):
        for number, hook in enumerate(_hooks(owner, [table])):
            yield _Value(f"{table.lstrip('_')}[{number}]", Kind.STRUCTURE, hook, depth=0)
            yield _Value(f"{table.lstrip('_')}[{number}]'s state", Kind.VARIABLE, hook, DEPTH)


def _in_variables(values: dict[str, object]) -> Iterator[_Value]:
    for name, value in sorted(values.items(), key=lambda item: item[0]):
        is_record = isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value))
        if isinstance(value, CONTAINERS) or is_record:
            yield _Value(name, Kind.VARIABLE, value, DEPTH)
        elif callable(value) or isinstance(value, CodeType | property):
            yield _Value(name, Kind.STRUCTURE, value, depth=0)
        else:
            yield _Value(name, Kind.VARIABLE, value, depth=0)


def _is_own_method(module: nn.Module, name: str, value: object) -> bool:
    """Return whether an attribute is only the module's own method, bound.

    Undoing a patch with ``module.forward = original`` leaves such an attribute behind.
    """
    is_bound = isinstance(value, MethodType) and value.__self__ is module
    return is_bound and getattr(value, "__func__", None) is getattr(type(module), name, None)


def _is_collection(kind: Kind, value: object) -> bool:
    if kind is Kind.VARIABLE:
        return not isinstance(value, (*SCALARS, Tensor))
    if not isinstance(value, dict):
        return False
    return any(isinstance(x, Tensor) for x in tree_leaves(list(value.values())))
