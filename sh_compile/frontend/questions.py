"""What a model's Python code is told when it asks for the values in a tensor that is being traced.

A value that follows from the model's constants alone is computed. One that depends on the tokens
has no answer, with one exception: a loop over experts may ask which of them have any tokens, to
skip the others. It is told that all have. That skipping changes nothing is then a *guess*.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

QUESTIONS = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero")
RANKINGS = ("topk", "argmax", "max", "sort", "argsort")
UNREPEATABLE = re.compile(r"rand|^normal$|bernoulli|multinomial|dropout|empty")
IN_PLACE = re.compile(
    r"[^_]_$|^__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor))__$"
)
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


class Known(NamedTuple):
    compute: Callable[[], Tensor]
    version: int  # of the traced tensor, which is no longer known once it is changed in place
    sources: frozenset[Tensor]  # the model's own


class Questions(TorchFunctionMode):
    def __init__(self, model: nn.Module, guesses: bool) -> None:
        super().__init__()
        self.model = model
        self.guesses = guesses
        self.real = dict(_tensors(model))
        self.asked: set[Tensor] = set()  # the constants on which the model's path depends

    @contextlib.contextmanager
    def answered(self) -> Iterator[None]:
        """Around one call of the model, whose tensors may by now have been swapped for fakes."""
        self.known = WeakTensorKeyDictionary()
        self.tests = WeakTensorKeyDictionary()
        self.experts = 0
        self.awaits_selection = False
        self.written = set[torch.UntypedStorage]()
        for place, x in _tensors(self.model):
            if (real := self.real.get(place)) is not None:
                self.known[x] = Known(lambda x=real: x, _version(x), frozenset([real]))  # type: ignore[misc]
        with self:
            yield
        self._check_selected()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name in ("__getitem__", "__setitem__"):
            args = args[0], tree_map_only(Tensor, self._as_index, args[1]), *args[2:]
        if IN_PLACE.search(name) or "out" in kwargs:  # in inference mode, no version shows it
            targets = tree_leaves(kwargs.get("out", args[:1]))
            self.written |= {x.untyped_storage() for x in targets if isinstance(x, FakeTensor)}
        given = tree_leaves((args, kwargs))
        inputs = [self._known(x) for x in given if isinstance(x, Tensor)]
        if None in inputs or any(isinstance(x, SYMBOLIC) for x in given):
            return self._guess(name, func, args, kwargs) if self.guesses else func(*args, **kwargs)
        known = dict(zip((id(x) for x in given if isinstance(x, Tensor)), inputs, strict=True))
        sources = frozenset[Tensor]().union(*(x.sources for x in inputs if x))

        @functools.cache
        def compute() -> Any:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                real = tree_map_only(Tensor, lambda x: known[id(x)].compute(), (args, kwargs))  # type: ignore[union-attr]
                return func(*real[0], **real[1])

        if name in QUESTIONS:
            self.asked |= sources
            return compute()
        result = func(*args, **kwargs)
        for number, x in enumerate([] if UNREPEATABLE.search(name) else tree_leaves(result)):
            if isinstance(x, FakeTensor) and not any(x is y for y in given):
                self.known[x] = Known(
                    functools.partial(_leaf, compute, number), _version(x), sources
                )
        return result

    def _known(self, x: Tensor) -> Known | None:
        if (known := self.known.get(x)) is None and type(x) in (Tensor, nn.Parameter):
            return Known(lambda: x, 0, frozenset([x]))
        is_written = isinstance(x, FakeTensor) and x.untyped_storage() in self.written
        return known if known and known.version == _version(x) and not is_written else None

    def _as_index(self, x: Tensor) -> Any:
        """Tracing would not know the number in a scalar, nor how many entries a mask selects."""
        is_mask = x.dtype == torch.bool
        if x.ndim != int(is_mask) or (known := self._known(x)) is None:
            return x
        self.asked |= known.sources
        with _disable_current_modes():
            value = known.compute()
            return value.nonzero().flatten().tolist() if is_mask else int(value)

    def _guess(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        x = args[0] if args and isinstance(args[0], Tensor) else None
        if x is not None and name == "__bool__" and x in self.tests:
            self._check_selected()
            self.awaits_selection = True
            return True
        is_plain = len(args) == 1 and all(not v or k == "sorted" for k, v in kwargs.items())
        if x is not None and self.experts and is_plain:
            is_by_expert = x.ndim == 1 and isinstance(x.shape[0], int) and len(x) >= self.experts
            if (name == "nonzero" and is_by_expert) or (
                name == "unique" and x.dtype == torch.int64
            ):
                with self:
                    every = torch.arange(self.experts, device=x.device)
                    return every if name == "unique" else every[:, None]
        result = func(*args, **kwargs)
        if x is not None and name in RANKINGS and isinstance(x.shape[-1:] and x.shape[-1], int):
            self.experts = x.shape[-1]
        if not self.experts:  # nothing has been ranked, so this is no loop over experts
            return result
        if name == "any" and not result.ndim:
            self.tests[result] = True
        for size in (s for y in tree_leaves(result) if isinstance(y, Tensor) for s in y.shape):
            if has_free_unbacked_symbols(size):
                self.awaits_selection = False
                torch._check(size > 0)
        return result

    def _check_selected(self) -> None:
        if self.awaits_selection:
            raise ValueError("it branches on any(), and then selects nothing: data-dependent")


def _tensors(model: nn.Module) -> Iterator[tuple[tuple[int, str], Tensor]]:
    for module in model.modules():
        held = {**vars(module), **module._buffers, **module._parameters}
        yield from (((id(module), name), x) for name, x in held.items() if isinstance(x, Tensor))


def _leaf(compute: Callable[[], Any], number: int) -> Tensor:
    return tree_leaves(compute())[number]


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
