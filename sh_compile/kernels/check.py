"""A quick trial of the loaded kernels, since the tests cannot meet every compiler and processor."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..ops.nearest import least_gaps
from ..ops.quantize import encode, quantize_vectors
from ..ops.quantized_weights import quantize_matrix, quantized_linear
from . import operators


def check_kernels() -> None:
    with torch.device("cpu"):
        for kernel, body, operands in _trials():
            pairs = zip(*(tree_leaves(f(*operands)) for f in (kernel, body)), strict=True)
            if not all(torch.allclose(a.float(), b.float(), 1e-3, 1e-3) for a, b in pairs):
                raise RuntimeError(
                    f"{kernel} gives wrong results as this machine's compiler has built it. Name "
                    'another in CXX and empty Inductor\'s cache, or use backend="eager".'
                )


def _trials() -> Iterator[tuple[Any, Callable[..., Any], tuple[Any, ...]]]:
    seeded = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, dtype=torch.float32)

    for bits, tokens in ((8, 1), (4, 20)):
        packed, scales = encode(random(1, 1, 50, 32), bits)
        at = 30 + torch.arange(tokens)[None]
        slots = torch.arange(50).int()[None, None]
        cache = packed, packed, scales, scales, None, None, None, slots, random(1, 1, 50)
        tally = random(1, 1, 50, 1), random(1, 1, tokens), None
        operands = random(tokens, 2, 32), at, *cache, *tally, 0.2, bits, 0, 0
        yield operators.NATIVE_ATTENTION, operators.attend_and_tally, operands
        signs = random(tokens, 70).sign()  # which 8 bits hold exactly
        yield (
            operators.NATIVE_LINEAR,
            quantized_linear,
            (signs, *quantize_matrix(random(40, 70), bits), 40),
        )
        yield operators.NATIVE_ENCODE, quantize_vectors, (random(2, 24), bits)
    yield operators.NATIVE_STREAMED, operators.streamed, (random(5, 70), random(9, 70))
    gaps = random(1, 9, 8), random(1, 50, 8), random(1, 50), torch.arange(9)[None] * 6
    yield operators.NATIVE_GAPS, least_gaps, gaps
