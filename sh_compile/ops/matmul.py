"""Variants of a matmul that are fast for the shapes of decode."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import as_node

BY_GROUP = "bhgti,bhio->bhgto"


class MatmulVariant(NamedTuple):
    """One implementation of ``linear``, called as ``function(x, weight, bias, *settings)``."""

    function: Callable[..., Tensor]
    settings: tuple[int, ...] = ()


def by_group(x: Tensor, matrices: Tensor) -> Tensor:
    """Compute [B, H, G, T, I] @ [B, H, I, O], without repeating a KV head's matrices G times."""
    return torch.einsum(BY_GROUP, x, matrices)


def linear_by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute ``linear`` by oneDNN, which on some processors is faster than torch's BLAS."""
    y = ONEDNN_LINEAR(x, weight)
    return y if bias is None else y + bias


def _onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    # The last four arguments say: no bias, and no fused activation, nor settings for one.
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")


# Hidden from Inductor, which would want the weight to be a constant.
ONEDNN_LINEAR = as_node("onednn_linear", _onednn_linear, fake=torch.nn.functional.linear)


def linear_in_slabs(x: Tensor, weight: Tensor, bias: Tensor | None, slabs: int) -> Tensor:
    """Compute ``linear`` as ``weight @ x.T``, with an equal slab of the weight for each thread.

    BLAS copies the right operand of a matmul into a layout of its own. For a few rows of ``x``
    that costs more than the matmul, and on the left the weight is only streamed through.
    """
    columns = x.reshape(-1, x.shape[-1]).T
    if slabs > 1 and len(weight) % slabs == 0:
        y = torch.bmm(weight.unflatten(0, (slabs, -1)), columns.expand(slabs, -1, -1)).flatten(0, 1)
    else:
        y = weight @ columns
    y = y.T.reshape(*x.shape[:-1], len(weight)).contiguous()
    return y if bias is None else y + bias
