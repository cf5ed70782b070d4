"""A quick trial of the loaded C++ kernels, since tests cannot meet every compiler and processor."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..ops.nearest import least_gaps
from ..ops.quantize import encode, quantize_vectors
from ..ops.quantized_weights import quantize_matrix, quantized_linear
from . import operators
from .operands import AttentionOperands, attend_in_aten


class Trial(NamedTuple):
    """One call of a kernel. ``operands`` must be in the order of the operator's schema."""

    kernel: Callable[..., Any]
    body: Callable[..., Any]  # in plain ATen
    operands: dict[str, Any]


def check_kernels() -> None:
    """Raise a RuntimeError if a kernel's results differ from those of its ATen body."""
    with torch.device("cpu"):
        for trial in _trials():
            if not _agrees(trial):
                raise RuntimeError(
                    f"{trial.kernel} gives wrong results as this machine's compiler has built it. "
                    'Name another in CXX and empty Inductor\'s cache, or use backend="eager".'
                )


def _agrees(trial: Trial) -> bool:
    ours = tree_leaves(trial.kernel(*trial.operands.values()))
    expected = tree_leaves(trial.body(**trial.operands))
    return all(
        torch.allclose(a.float(), b.float(), rtol=1e-3, atol=1e-3)
        for a, b in zip(ours, expected, strict=True)
    )


def _attend(**operands: Any) -> tuple[Tensor, ...]:
    return attend_in_aten(AttentionOperands(**operands))


def _stored_by(store: Callable[..., None], new: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the slots after a store of ``new`` [tokens, 2, width]: one head's keys and values."""
    tokens, _, width = new.shape
    packed, scales = encode(new.new_zeros(2, 1, 1, tokens, width), bits)
    index = torch.tensor([[[0, 0, slot]] for slot in range(tokens)])
    real = torch.ones(1, tokens, dtype=torch.bool)
    store(*packed, *scales, *new.chunk(2, 1), index, real, bits, True)
    return packed, scales


def _trials() -> Iterator[Trial]:
    seeded = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=seeded, dtype=torch.float32)

    for bits, tokens in ((None, 1), (None, 20), (8, 1), (4, 20)):
        vectors = random(1, 1, 90, 32)
        stored, *scales = encode(vectors, bits) if bits else [vectors]
        attention = AttentionOperands(
            query=random(tokens, 2, 32),
            query_positions=70 + torch.arange(tokens)[None],
            keys=[stored],
            values=[stored],
            key_scales=scales,
            value_scales=scales,
            residuals=None,
            outliers=None,
            basis=None,
            key_positions=torch.arange(90).int()[None, None],
            bias=random(1, 1, 90),
            tables=[0.1 * random(2)],
            tally=random(1, 1, 90, 1),
            weights=random(1, 1, tokens),
            fade=None,
            score="sub(tanh(score), mul(table(0, head), sub(query, key)))",
            scale=0.2,
            bits=bits,
            window=None,
            span=None,
            below_uniform=False,
            rotated=bits is not None,
        )
        yield Trial(operators.FUSED_ATTENTION, _attend, attention._asdict())
    for bits, tokens in ((8, 1), (4, 20)):
        weight = quantize_matrix(random(40, 70), bits)
        signs = random(tokens, 70).sign()  # the kernel quantizes x to 8 bits, which is exact here
        linear = {"x": signs, "packed": weight.packed, "scales": weight.scales, "outputs": 40}
        yield Trial(operators.NATIVE_LINEAR, quantized_linear, linear)
        encoding = {"vectors": random(2, 24), "bits": bits}
        yield Trial(operators.NATIVE_ENCODE, quantize_vectors, encoding)
        packed, slot_scales = encode(random(2, 5, 24), bits)
        stored_slots = {"packed": packed, "scales": slot_scales, "bits": bits}
        yield Trial(operators.NATIVE_DECODE, operators.decode_floats, stored_slots)
        storing = {"new": random(3, 2, 32), "bits": bits}
        by_kernel = functools.partial(_stored_by, operators.NATIVE_STORE)
        yield Trial(by_kernel, functools.partial(_stored_by, operators.store), storing)
    streamed = {"x": random(5, 70), "weight": random(9, 70)}
    yield Trial(operators.NATIVE_STREAMED, operators.streamed, streamed)
    gaps = {
        "some": random(1, 9, 8),
        "keys": random(1, 50, 8),
        "norms": random(1, 50),
        "ends": torch.arange(9)[None] * 6,
    }
    yield Trial(operators.NATIVE_GAPS, least_gaps, gaps)
