"""What a model's Python code is told when it asks for the values in a tensor that is being traced.

    if self.scale.item() > 1:       # follows from the model's constants, and is computed
    if attention_mask.all():        # follows from a tensor of ones (uniform.py)
    if (chosen == e).any():         # depends on the tokens (decisions.py)

A traced tensor is fake, and has no values. So for each one that follows from constants alone, a way
to compute it is kept. The third kind of question has no true answer. The trace fails on it, unless
``decisions`` has been set to choose one.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from . import uniform
from .decisions import Decisions

# The methods that turn a tensor's values into Python's.
QUESTIONS = (
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "__contains__",
    "item",
    "tolist",
    "is_nonzero",
    "equal",
    "allclose",
)
# Functions that would give another result if they were computed again.
UNREPEATABLE = re.compile(r"rand|^normal$|bernoulli|multinomial|dropout|empty")
# Such as `add_`, `__iadd__` and `__setitem__`.
IN_PLACE = re.compile(
    r"[^_]_$|^__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__$"
)
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Known(NamedTuple):
    """How to compute the real value of a traced tensor."""

    compute: Callable[[], Tensor]
    sources: frozenset[Tensor]  # the model's own tensors that go into it


class Questions(TorchFunctionMode):
    """Follows which traced tensors have known values, and answers questions about them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.real = dict(_tensors(model))
        self.asked: set[Tensor] = set()  # the constants on which the model's path depends
        self.decisions: Decisions | None = None

    @contextlib.contextmanager
    def answered(self) -> Iterator[None]:
        """Surround one call of the model, whose tensors may by now have been swapped for fakes."""
        self.known = WeakTensorKeyDictionary()  # a `Known` for each tensor of constants
        self.entries = WeakTensorKeyDictionary()  # the one number in each uniform tensor
        self.versions = WeakTensorKeyDictionary()  # each tensor's version when it was noted
        self.written = set[torch.UntypedStorage]()
        for place, x in _tensors(self.model):
            if (real := self.real.get(place)) is not None:
                self._note(self.known, x, _constant(real))
        with self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in ("__getitem__", "__setitem__"):
            args = args[0], tree_map_only(Tensor, self._as_index, args[1]), *args[2:]
        # After a write, what was known of a tensor is stale. Inference mode has no version counter.
        if IN_PLACE.search(name) or "out" in kwargs:
            targets = tree_leaves(kwargs.get("out", args[:1]))
            self.written |= {x.untyped_storage() for x in targets if isinstance(x, FakeTensor)}
        if (answer := uniform.answer(name, args, self._entry)) is not None:
            return answer
        result = self._call(name, func, args, kwargs)
        if (entry := uniform.entry_of_result(func, args, kwargs, result, self._entry)) is not None:
            self._note(self.entries, result, entry)
        return result

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """Make a call, or answer it if it is a question. Note its results if they are constants."""
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, Tensor)]
        known = {id(x): found for x in tensors if (found := self._known(x)) is not None}
        if any(id(x) not in known for x in tensors) or any(isinstance(x, SYMBOLIC) for x in given):
            if self.decisions is None:
                return func(*args, **kwargs)
            return self.decisions.call(name, func, args, kwargs)
        sources = frozenset[Tensor]().union(*(x.sources for x in known.values()))

        @functools.cache
        def compute() -> Any:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                real = tree_map_only(Tensor, lambda x: known[id(x)].compute(), (args, kwargs))
                return func(*real[0], **real[1])

        if name in QUESTIONS:
            self.asked |= sources
            return compute()
        result = func(*args, **kwargs)
        if not UNREPEATABLE.search(name):
            for number, x in enumerate(tree_leaves(result)):
                if isinstance(x, FakeTensor) and not any(x is y for y in given):
                    leaf = functools.partial(_leaf, compute, number)
                    self._note(self.known, x, Known(leaf, sources))
        return result

    def make(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Call a function of constants, so that its result counts as known."""
        return self._call(func.__name__, func, args, kwargs)

    def is_known(self, x: Tensor) -> bool:
        """Return whether a tensor follows from the model's constants alone."""
        return self._known(x) is not None

    def _note(self, table: WeakTensorKeyDictionary, x: Tensor, value: object) -> None:
        table[x] = value
        self.versions[x] = _version(x)

    def _is_unchanged(self, x: Tensor) -> bool:
        is_written = isinstance(x, FakeTensor) and x.untyped_storage() in self.written
        return not is_written and self.versions.get(x) == _version(x)

    def _known(self, x: Tensor) -> Known | None:
        if (known := self.known.get(x)) is None:
            return _constant(x) if type(x) in (Tensor, nn.Parameter) else None
        return known if self._is_unchanged(x) else None

    def _entry(self, x: Tensor) -> uniform.Entry | None:
        return self.entries[x] if x in self.entries and self._is_unchanged(x) else None

    def _as_index(self, x: Tensor) -> Any:
        """Return a constant scalar or mask as plain numbers, which tracing would not know."""
        is_mask = x.dtype == torch.bool
        if x.ndim != int(is_mask) or (known := self._known(x)) is None:
            return x
        self.asked |= known.sources
        with _disable_current_modes():
            value = known.compute()
            return value.nonzero().flatten().tolist() if is_mask else int(value)


def _constant(x: Tensor) -> Known:
    return Known(lambda: x, frozenset([x]))


def _tensors(model: nn.Module) -> Iterator[tuple[tuple[int, str], Tensor]]:
    """Yield each tensor that a module holds, after the module's id and the tensor's name."""
    for module in model.modules():
        held = {**vars(module), **module._buffers, **module._parameters}
        yield from (((id(module), name), x) for name, x in held.items() if isinstance(x, Tensor))


def _leaf(compute: Callable[[], Any], number: int) -> Tensor:
    return tree_leaves(compute())[number]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
