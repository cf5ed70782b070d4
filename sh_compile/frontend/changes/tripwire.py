"""A fast test of whether a model may have changed since it was captured. It runs for every token.

It compares version counters, addresses and a few bytes of each tensor, in loops that run in C. A
false alarm only costs time, because a full comparison (``snapshot.py``) then decides.

It misses an edit to a part of a large tensor that does not move the version counter, and a change
that lies deep in containers or outside the modules. The full comparison at the next prompt finds
those.
"""

import copy
import itertools
import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version

from .checksums import has_values, samples

OBJECTS_PER_SECTION = 8
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")

_ADDRESS: Callable[[Any], int] = Tensor.data_ptr  # raises for the None of a freed tensor
_VERSION = operator.attrgetter("_version")
_FORWARD = operator.attrgetter("forward")


class Tripwire:
    """Remembers the state of some objects and tensors, in sections that can be tested apart."""

    def __init__(
        self,
        objects: Sequence[object],
        tensors: Sequence[Tensor],
        plain_containers: Sequence[object],
    ) -> None:
        count = max(1, math.ceil(len(objects) / OBJECTS_PER_SECTION))
        sections = [
            _Section(objects[n::count], tensors[n::count], plain_containers[n::count])
            for n in range(count)
        ]
        self._next_section = itertools.cycle(sections)
        self._whole = _Section(objects, tensors, plain_containers)
        self._samples = _Samples(tensors)
        self._classes = list({type(x) for x in objects if isinstance(x, nn.Module)})
        self._global_state = self._read_global_state()

    def is_tripped(self) -> bool:
        """Test everything. This waits for a GPU."""
        return (
            self._read_global_state() != self._global_state
            or self._whole.is_tripped()
            or self._samples.have_changed()
        )

    def is_next_section_tripped(self) -> bool:
        """Test one section, in a time that does not grow with the model, and without a wait."""
        return next(self._next_section).is_tripped()

    def _read_global_state(self) -> list[object]:
        tables = torch.nn.modules.module
        return [
            dict_version(tables._global_forward_pre_hooks),
            dict_version(tables._global_forward_hooks),
            *map(_FORWARD, self._classes),
        ]


class _Section:
    """A share of the objects and tensors. It holds them weakly, so the user can free the model."""

    def __init__(
        self, objects: Sequence[object], tensors: Sequence[Tensor], containers: Sequence[object]
    ) -> None:
        self._objects = list(map(weakref.ref, objects))
        self._tensors = [weakref.ref(x) for x in tensors if has_values(x)]
        self._counted = [weakref.ref(x) for x in tensors if not x.is_inference()]
        self._containers = [x for x in containers if x]
        self._container_copies = copy.deepcopy(self._containers)
        self._empty = [x for x in containers if not x]  # quicker to test than to compare
        # A module's dictionary of members or hooks may lead back to the model, and so keep it
        # alive. It is therefore looked up through the module each time.
        self._table_owners = list[int]()
        self._table_names = list[str]()
        for number, module in enumerate(objects):
            if not isinstance(module, nn.Module):
                continue
            for name in (*MEMBER_TABLES, *HOOK_TABLES):
                table = getattr(module, name)
                if not isinstance(table, dict):  # compressed-tensors' own; its tensors are watched
                    continue
                if table:
                    self._table_owners.append(number)
                    self._table_names.append(name)
                elif name in HOOK_TABLES:
                    self._empty.append(table)
        self._state = self._read()

    def is_tripped(self) -> bool:
        try:
            return (
                self._read() != self._state
                or any(self._empty)
                or self._containers != self._container_copies
            )
        except (TypeError, AttributeError, ValueError, RuntimeError):
            return True  # a weak reference has died, or a container now holds a tensor

    def _read(self) -> list[object]:
        """Return what is compared. A dictionary's version changes with each write to it."""
        objects = list(map(operator.call, self._objects))
        fields = list(map(vars, objects))
        owners = map(fields.__getitem__, self._table_owners)
        return [
            *map(type, objects),
            *map(dict_version, fields),
            *map(dict_version, map(operator.getitem, owners, self._table_names)),
            *map(_ADDRESS, map(operator.call, self._tensors)),
            *map(_VERSION, map(operator.call, self._counted)),
        ]


class _Samples:
    """A few bytes of each tensor, as views that are dropped when the tensor is."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        views = defaultdict[torch.device, list[Tensor]](list)
        for view in (view for tensor in tensors for view in samples(tensor)):
            views[view.device].append(view)
        self._views = views
        self._values = {device: torch.cat(own) for device, own in views.items()}
        # A view would keep its tensor's memory alive, so all are dropped when any tensor is freed.
        self._owners = [weakref.ref(x, lambda _: views.clear()) for x in tensors]

    def have_changed(self) -> bool:
        for device, values in self._values.items():
            views = self._views.get(device)
            if views is None or not torch.equal(torch.cat(views), values):
                return True
        return False
