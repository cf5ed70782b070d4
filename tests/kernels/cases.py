"""Random operands for the kernels, and what to expect of them.

As a program, it tries a library that was built with other flags: ``cases LIBRARY COUNT``.
"""

import random
import sys

import torch

from sh_compile.kernels import encode_by_kernel, operators, rotate_by_kernel
from sh_compile.kernels.operators import (
    NATIVE_ATTENTION,
    NATIVE_GAPS,
    NATIVE_LINEAR,
    attend_and_tally,
)
from sh_compile.layout import RECENT
from sh_compile.ops import quantize, quantized_weights
from sh_compile.ops.nearest import least_gaps

STORAGES = [torch.float32, torch.float16, torch.bfloat16, 8, 4]


def attention_operands(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    storage = STORAGES[seed % len(STORAGES)]
    pick = chance.choice
    rows = chance.randint(1, 3)
    heads = chance.randint(1, 3)
    group = pick([1, 2, 3, 8, 13])
    tokens = pick([1, 1, 2, 5, 23, 70])
    bits = storage if storage in (4, 8) else 0
    slots = tokens + pick([0, 1, 15, 47, 96 - tokens % 16, 200])
    width, value_width = (pick([2, 6, 16, 24, 64, 80]) for _ in range(2))

    def stored(width):
        x = torch.randn(rows, heads, slots, width)
        return quantize.encode(x, bits) if bits else (x.to(storage), None)

    def maybe(x):
        return pick([x, None])

    # Older tokens with gaps, the step's own, and free slots.
    start = torch.randint(400, 2**30, (rows, 1))
    older = chance.randint(0, slots - tokens)
    gaps = -1 - torch.rand(rows, heads, 400).argsort(-1)[..., :older]
    offsets = torch.cat([gaps, torch.arange(slots - older).expand(rows, heads, -1)], -1)
    keys, key_scales = stored(width)
    values, value_scales = stored(value_width)
    apart = pick([0, 2]) if bits else 0
    counters = pick([0, 1, 1, 7])
    residuals = 0.1 * torch.randn(rows, heads, RECENT + tokens, width).half()
    return {
        "query": torch.randn(heads * group, rows * tokens, width).transpose(0, 1),
        "query_positions": start + torch.arange(tokens),
        "keys": keys,
        "values": values,
        "key_scales": key_scales,
        "value_scales": value_scales,
        "residuals": residuals if bits == 4 else None,
        "outliers": torch.randn(rows, heads, slots, apart) if apart else None,
        "basis": torch.randn(heads, apart, width) if apart else None,
        "key_positions": (start[..., None] + offsets).int(),
        "bias": maybe(torch.rand(rows, heads, slots)),
        "tally": torch.rand(rows, heads, slots, counters) if counters else None,
        "weights": torch.rand(rows, counters, tokens) if counters else None,
        "fade": maybe(torch.rand(rows, 1, 1, 1)),
        "scale": pick([1.0, width**-0.5]),
        "bits": bits,
        "window": pick([0, 0, 1, 30]),
        "span": pick([0, 0, 50]),
    }


def check_attention(seed):
    """Against the ATen lowering, in float64."""
    operands = attention_operands(seed)
    precise = {
        name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in operands.items()
    }
    for ours, expected in zip(
        NATIVE_ATTENTION(**operands), attend_and_tally(**precise), strict=True
    ):
        torch.testing.assert_close(ours.double(), expected, rtol=1e-4, atol=1e-4)


def check_linear(seed):
    """The inputs are of the kind that 8 bits hold exactly, so nothing but the sums is rounded."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rows = chance.choice([0, 1, 2, 5, 6, 13, 150])
    inputs = chance.choice([1, 31, 32, 100, 2048])
    outputs = chance.choice([1, 17, 32, 70, 256])
    bits = (8, 4)[seed % 2]
    weight = quantized_weights.quantize_matrix(torch.randn(outputs, inputs), bits)
    levels = torch.randint(-127, 128, (rows, inputs))
    levels[:, :: quantized_weights.BLOCK] = chance.choice([127, -127])
    x = levels * torch.rand(rows, inputs).repeat_interleave(quantized_weights.BLOCK, 1)[:, :inputs]
    expected = quantized_weights.quantized_linear(x.double(), *weight, outputs)
    ours = NATIVE_LINEAR(x, *weight, outputs).double()
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-3 * inputs**0.5)


def check_streamed(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rows = chance.choice([0, 1, 2, 3, 4, 7, 33])
    inputs = chance.choice([1, 15, 16, 100, 2048])
    x = torch.randn(rows, inputs)
    weight = torch.randn(chance.choice([1, 3, 4, 70, 257]), inputs)
    ours = operators.NATIVE_STREAMED(x, weight)
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(ours.double(), expected, rtol=0, atol=1e-5 * inputs**0.5)


def check_gaps(seed):
    """Small whole numbers, whose dot products are exact, and many of whose gaps are equal."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    count, slots, width = (chance.choice([1, 7, 48, 65, 130]) for _ in range(3))
    some, keys = (torch.randint(-2, 3, (2, n, width)).float() for n in (count, slots))
    operands = some, keys, keys.square().sum(-1), torch.randint(slots + 1, (2, count))
    torch.testing.assert_close(NATIVE_GAPS(*operands), (*least_gaps(*operands),), rtol=0, atol=0)


def check_packed(seed):
    """A number that lies between two levels may take either, in one vector of a hundred."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    bits = (8, 4)[seed % 2]
    width = chance.choice([2, 6, 16, 48, 80, 128])
    x = torch.randn(chance.choice([1, 7, 300]), 3, width) * chance.choice([0, 1e-3, 1, 1e7])
    turn = quantize.rotation(width).float()
    close = {"rtol": 0, "atol": 1e-5 * float(x.abs().max())}
    torch.testing.assert_close(rotate_by_kernel(x, turn), x @ turn, **close)
    packed, scales = encode_by_kernel([x], bits)
    expected, its_scales = quantize.encode(x, bits)
    assert (packed != expected).any(-1).float().mean() <= 0.01
    torch.testing.assert_close(scales, its_scales, rtol=1e-2, atol=0)


CHECKS = check_attention, check_linear, check_streamed, check_gaps, check_packed


def has_kernels():
    names = [x.name() for name, x in vars(operators).items() if name.startswith("NATIVE_")]
    return all(torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU") for name in names)


if __name__ == "__main__":
    torch.ops.load_library(sys.argv[1])
    torch.set_num_threads(2)
    assert has_kernels()
    for seed in range(int(sys.argv[2])):
        for check in CHECKS:
            check(seed)
