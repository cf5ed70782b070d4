"""A cache of the shapes that operations on fake tensors give, which makes tracing faster.

With symbolic sizes, torch takes a millisecond or more to work out one result, and a model repeats
the same operations in every layer and in every trace. torch's own cache lasts for one trace, and
with several symbolic sizes it costs more than it saves. ``patches.py`` puts this one in its place.

An operation may add a guard to the trace's ``ShapeEnv``, or its result may rest on an earlier
guard. So the key holds all that the environment knows, and a call that adds to that is never
cached.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import SymInt, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx.experimental import _config as tracing_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, proxy_call
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import size_cache

Dispatch = Callable[..., Any]
aten = torch.ops.aten

MOST_RESULTS = 50_000  # at so many, the cache is emptied
CONSTANTS = {int, float, bool, str, type(None), torch.dtype, torch.device}
CONSTANTS |= {torch.layout, torch.memory_format}
IMPURE = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
# These always make a new tensor, so of a real weight among their operands only the layout matters.
READ_WEIGHTS = {aten.linear.default, aten.addmm.default, aten.layer_norm.default, aten.mul.Tensor}
META = torch.device("meta")


class _UncacheableError(Exception):
    """A call has an operand or a result that a key or an entry cannot describe."""


@dataclass(frozen=True)
class _GivenSize:
    """A result's size that is the same object as an operand's, by its number in ``_Operands``."""

    number: int


_Size = int | _GivenSize | dict[str, Any]  # the last is a new symbolic size, as its fields


class _Operands:
    """The tensors and symbolic sizes of one call, numbered in the order of its key."""

    def __init__(self, mode: FakeTensorMode, op: Any) -> None:
        self.mode = mode
        self.takes_weights = mode.allow_non_fake_inputs and op in READ_WEIGHTS
        self.tensors: list[FakeTensor] = []
        self.sizes: list[SymInt] = []
        self.numbers: dict[int, int] = {}  # of the sizes, by the identity of their nodes

    def describe(self, x: Any) -> object:
        """Return an argument as a part of the key, and note the tensors and sizes in it."""
        kind = type(x)
        if kind in CONSTANTS:
            return kind, x  # because 1 == 1.0 == True
        if kind is SymInt:
            return self._describe_size(x)
        if kind is FakeTensor:
            _check_plain(x, self.mode)
            self.tensors.append(x)
            sizes = (*x.shape, *x.stride(), x.storage_offset())
            described = [n if type(n) is int else self._describe_size(n) for n in sizes]
            return x.dtype, x.fake_device, x.requires_grad, *described
        if kind is nn.Parameter and self.takes_weights and x.layout == torch.strided:
            return kind, x.dtype, x.device, x.requires_grad, x.shape, x.stride()
        if isinstance(x, list | tuple):
            return list, *map(self.describe, x)
        raise _UncacheableError

    def _describe_size(self, size: Any) -> object:
        node = size.node
        if id(node) in self.numbers:
            return (self.numbers[id(node)],)
        if type(node) is not SymNode or node._hint is None:
            raise _UncacheableError
        self.numbers[id(node)] = len(self.sizes)
        self.sizes.append(size)
        return size_cache.describe(node)

    def store_size(self, size: Any) -> _Size:
        """Return a result's size in a form that holds for any call with the same key."""
        if type(size) is int:
            return size
        if id(size.node) in self.numbers:
            return _GivenSize(self.numbers[id(size.node)])
        if type(size.node) is not SymNode or size.node._hint is None:
            raise _UncacheableError
        return size_cache.stored(size.node)

    def restore_size(self, size: _Size) -> int | SymInt:
        """Return a stored size as one of this call."""
        if isinstance(size, int):
            return size
        if isinstance(size, _GivenSize):
            return self.sizes[size.number]
        return SymInt(size_cache.restored(size, self.mode.shape_env))


@dataclass(frozen=True)
class _Result:
    """One tensor that an operation returns, in terms of its operands."""

    dtype: torch.dtype
    device: torch.device
    shape: Sequence[_Size]
    strides: Sequence[_Size]
    offset: _Size
    nbytes: _Size  # of its memory, if that is its own
    base: int | None  # the number of the operand whose memory it shares
    is_base: bool  # whether it is that operand itself

    @classmethod
    def of(cls, x: Any, operands: _Operands) -> "_Result":
        _check_plain(x, operands.mode)
        memory = x.untyped_storage()._cdata
        bases = [
            n
            for n, given in enumerate(operands.tensors)
            if given.untyped_storage()._cdata == memory
        ]
        offset = operands.store_size(x.storage_offset())
        base = operands.tensors[bases[0]] if bases else None
        # `restore` can only make a new tensor, or a plain view of one operand.
        if len(bases) > 1 or (base is None and offset != 0):
            raise _UncacheableError
        if x is not base and (x.requires_grad or (base is not None and base.dtype != x.dtype)):
            raise _UncacheableError
        return cls(
            dtype=x.dtype,
            device=x.fake_device,
            shape=[operands.store_size(size) for size in x.shape],
            strides=[operands.store_size(stride) for stride in x.stride()],
            offset=offset,
            nbytes=0 if bases else operands.store_size(x.untyped_storage().nbytes()),
            base=bases[0] if bases else None,
            is_base=x is base,
        )

    def restore(self, operands: _Operands) -> FakeTensor:
        """Return a new fake tensor like the stored one, for this call's operands."""
        base = None if self.base is None else operands.tensors[self.base]
        if base is not None and self.is_base:
            return base
        mode = operands.mode
        shape = [operands.restore_size(size) for size in self.shape]
        strides = [operands.restore_size(stride) for stride in self.strides]
        offset = operands.restore_size(self.offset)
        assert mode.shape_env is not None
        with in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
            memory = base
            if memory is None:  # `empty_strided` would work out the bytes again, in sympy
                memory = aten.empty.memory_format([0], dtype=self.dtype, device=META)
                torch.ops.inductor.resize_storage_bytes_(memory, operands.restore_size(self.nbytes))
            meta = aten.as_strided.default(memory, shape, strides, offset)
        return FakeTensor(mode, meta, self.device)


_Entry = _Result | tuple[type, list[_Result]]
_entries: dict[object, _Entry] = {}
_states: dict[object, object] = {}  # for each state of a shape environment, a token for the keys
_last_state = weakref.WeakKeyDictionary[ShapeEnv, tuple[object, object]]()


def cached(dispatch: Dispatch) -> Dispatch:
    """Wrap the ``FakeTensorMode`` method that works out a result, so that it does each once."""

    def compute(mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        env = mode.shape_env
        if env is None or not _is_pure(op) or mode.propagate_real_tensors or get_proxy_mode():
            return dispatch(mode, op, types, args, kwargs)
        operands = _Operands(mode, op)
        try:
            given = operands.describe(args), *kwargs, operands.describe(tuple(kwargs.values()))
        except _UncacheableError:
            return dispatch(mode, op, types, args, kwargs)
        state = _state(env)
        key = op, given, state, _modes()
        entry = _entries.get(key)
        if isinstance(entry, _Result):
            return entry.restore(operands)
        if entry is not None:
            kind, results = entry
            return kind(result.restore(operands) for result in results)
        result = dispatch(mode, op, types, args, kwargs)
        if _state(env) is state:
            _remember(key, result, operands)
        return result

    return compute


def traced_whole(mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
    """Record an operation as torch's ``proxy_call`` does, but look up a ``linear``'s result whole.

    An export keeps it as one node, yet autograd would take it apart to find its shape.
    """
    is_whole = pre_dispatch and op is aten.linear.default and not torch.is_grad_enabled()
    is_plain = is_whole and all(x is None or type(x) is FakeTensor for x in args)
    with torch._C._AutoDispatchBelowAutograd() if is_plain else contextlib.nullcontext():
        return proxy_call(mode, op, pre_dispatch, args, kwargs)


def _remember(key: object, result: Any, operands: _Operands) -> None:
    if len(_entries) >= MOST_RESULTS:
        _entries.clear()
        _states.clear()
    try:
        if type(result) in (list, tuple):
            _entries[key] = type(result), [_Result.of(x, operands) for x in result]
        else:
            _entries[key] = _Result.of(result, operands)
    except _UncacheableError:
        pass


@functools.cache
def _is_pure(op: Any) -> bool:
    """Return whether an operation is one of torch's own, and neither reads values nor writes."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace in ("aten", "prims")
        and not op._schema.is_mutable
        and IMPURE.isdisjoint(op.tags)
    )


def _check_plain(x: Any, mode: FakeTensorMode) -> None:
    """Raise unless a tensor's dtype, device, sizes and strides describe it in full."""
    if type(x) is not FakeTensor or x.fake_mode is not mode or x.constant is not None:
        raise _UncacheableError
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        raise _UncacheableError


def _state(env: ShapeEnv) -> object:
    """Return a token that two environments share only if they know the same about their sizes."""
    ranges = tuple(env.var_to_range.items())
    # A quick test of whether the environment has changed. Apart from the ranges, it only grows.
    progress = ranges, len(env.guards), env._get_key()
    last, token = _last_state.get(env, (None, None))
    if progress != last:
        asserted = (x.expr for some in env.deferred_runtime_asserts.values() for x in some)
        state = (
            env.settings,
            ranges,
            frozenset(guard.expr for guard in env.guards),
            frozenset(env.replacements.items()),
            frozenset(env.divisible),
            frozenset(asserted),
        )
        token = _states.setdefault(state, object())
        _last_state[env] = progress, token
    return token


def _modes() -> tuple[object, ...]:
    """Return the switches of torch that bear on a result, or on the guards that it needs."""
    return (
        torch.get_default_dtype(),
        torch._C._get_default_device(),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.compiler._is_exporting_flag,
        tracing_config.backed_size_oblivious,
        ShapeEnv._suppress_guards_tls(),
    )
