"""Gives an eviction's work on whole vectors to C++ kernels.

An eviction runs the policy's Python code, which no pass can rewrite. So a ``TorchFunctionMode``
replaces the calls as they are made.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..ops.evicting import decode_slots, encode_slots, sum_by_target, take_slots
from ..ops.nearest import gap_to_earlier, nearest_key
from .lowerings import encode_vectors
from .operators import NATIVE_DECODE, NATIVE_ENCODE, NATIVE_GAPS, NATIVE_POOL, NATIVE_TAKE


def evict_by_kernel(evict: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
    """Run an eviction, with kernels for the functions of ``ops.nearest`` and ``ops.evicting``."""
    with _Lowering():
        return evict(*inputs)


def _nearest_key(some: Tensor, keys: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    ends = torch.full(some.shape[:2], keys.shape[1], device=keys.device)
    return NATIVE_GAPS(some, keys, norms, ends)


def _gap_to_earlier(keys: Tensor, norms: Tensor, start: int, end: int, numbers: Tensor) -> Tensor:
    return NATIVE_GAPS(keys.index_select(1, numbers), keys, norms, numbers.expand(len(keys), -1))[0]


def _decode_slots(packed: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    if dtype != torch.float32:
        return decode_slots(packed, scales, bits, dtype)
    return NATIVE_DECODE(packed, scales, bits)


# By a function and the type of its first operand. Inductor gathers floats well, but not bytes.
_LOWERINGS: dict[tuple[Callable[..., Any], torch.dtype], Callable[..., Any]] = {
    (nearest_key, torch.float32): _nearest_key,
    (gap_to_earlier, torch.float32): _gap_to_earlier,
    (decode_slots, torch.uint8): _decode_slots,
    (encode_slots, torch.float32): encode_vectors,
    (take_slots, torch.uint8): NATIVE_TAKE,
    (sum_by_target, torch.float32): NATIVE_POOL,
}
_LOWERED = {function for function, _ in _LOWERINGS}


class _Lowering(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _LOWERED:
            func = _LOWERINGS.get((func, args[0].dtype), func)
        return func(*args, **(kwargs or {}))


def _batched(operator: Any, info: Any, dims: Sequence[int | None], *operands: Any) -> Any:
    """Run an operator under ``torch.vmap``: the heads of several evictions are just more heads."""

    def joined(x: Any, dim: int | None) -> Any:
        if not isinstance(x, Tensor):
            return x
        stacked = x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        return stacked.flatten(0, 1)

    results = operator(*map(joined, operands, dims))
    apart = tree_map(lambda x: x.unflatten(0, (info.batch_size, -1)), results)
    return apart, tree_map(lambda _: 0, results)


for _operator in (NATIVE_DECODE, NATIVE_ENCODE, NATIVE_GAPS, NATIVE_POOL, NATIVE_TAKE):
    torch.library.register_vmap(_operator, functools.partial(_batched, _operator))
