"""Gives the nearest-key search of an eviction to its C++ kernel.

An eviction runs the policy's Python code, which no pass can rewrite. So a ``TorchFunctionMode``
replaces the calls as they are made.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ops.nearest import gap_to_earlier, nearest_key
from .operators import NATIVE_GAPS


def evict_by_kernel(evict: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Sequence[Tensor]:
    """Run an eviction, with the kernel in place of ``nearest_key`` and ``gap_to_earlier``."""
    with _Lowering():
        return evict(*inputs)


def _nearest_key(some: Tensor, keys: Tensor, norms: Tensor) -> tuple[Tensor, Tensor]:
    ends = torch.full(some.shape[:2], keys.shape[1], device=keys.device)
    return NATIVE_GAPS(some, keys, norms, ends)


def _gap_to_earlier(keys: Tensor, norms: Tensor, start: int, end: int, numbers: Tensor) -> Tensor:
    return NATIVE_GAPS(keys.index_select(1, numbers), keys, norms, numbers.expand(len(keys), -1))[0]


class _Lowering(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nearest_key, gap_to_earlier) and args[0].dtype == torch.float32:
            func = _nearest_key if func is nearest_key else _gap_to_earlier
        return func(*args, **(kwargs or {}))


@torch.library.register_vmap(NATIVE_GAPS)
def _(info: Any, dims: Sequence[int | None], *operands: Tensor) -> Any:
    """Batch the kernel for ``torch.vmap``: the heads of several evictions are just more heads."""
    stacked = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    )
    results = NATIVE_GAPS(*(x.flatten(0, 1) for x in stacked))
    return tuple(x.unflatten(0, (info.batch_size, -1)) for x in results), (0, 0)
