"""Random operands for the kernels, and what to expect of them.

As a program, it tries a library that was built with other flags: ``cases LIBRARY COUNT``.
"""

import random
import sys

import torch
from torch.utils._pytree import tree_map_only

from sh_compile.kernels import encode_by_kernel, operators, rotate_by_kernel
from sh_compile.kernels.operands import attend_in_aten
from sh_compile.kernels.operators import FUSED_ATTENTION, NATIVE_GAPS, NATIVE_LINEAR
from sh_compile.ops import evicting, quantize, quantized_weights, slots
from sh_compile.ops.nearest import FAR, least_gaps
from . import triton_cases
from .formula_cases import check_formula

STORAGES = [torch.float32, torch.float16, torch.bfloat16, 8, 4]


def attention_operands(seed):
    """Of the kinds that the Triton kernel is tried on."""
    pick = random.Random(seed).choice
    widths = [2, 6, 16, 24, 64, 80]
    case = triton_cases.AttentionCase(
        storage=STORAGES[seed % len(STORAGES)],
        rows=pick([1, 2, 3]),
        heads=pick([1, 2, 3]),
        group=pick([1, 2, 3, 8, 13, 50]),
        tokens=pick([1, 1, 2, 5, 23]),
        older=pick([0, 1, 15, 63, 127, 200]),
        free=pick([0, 0, 1, 70]),
        key_width=pick([*widths, 288]),
        value_width=pick([*widths, 0]),
        is_ring=pick([False, False, True]),
        has_bias=pick([False, True]),
        outliers=pick([0, 2]),
        counters=pick([0, 1, 1, 7]),
        fades=pick([False, True]),
        below_uniform=pick([False, False, True]),
        formula=pick(["plain"] * 4 + list(triton_cases.FORMULAS)),
        window=pick([None, None, 1, 30]),
        span=pick([None, None, 50]),
        seed=seed,
    )
    operands = triton_cases.attention_operands(case)
    return operands._replace(rotated=operands.bits is not None and pick([False, True]))


def check_attention(seed):
    """Against the ATen lowering, in float64."""
    operands = attention_operands(seed)
    precise = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, operands
    )
    expected = attend_in_aten(precise)
    output, tally, log_sum = (x.double() for x in FUSED_ATTENTION(*operands))
    # With quantized slots, the kernel may round the queries and the probabilities to 16 bits.
    close = dict.fromkeys(["rtol", "atol"], 5e-4 if operands.bits else 2e-5)
    torch.testing.assert_close(output, expected.output, **close)
    torch.testing.assert_close(log_sum, expected.log_sum, **close)
    if operands.below_uniform:  # a probability next to the threshold may vote either way
        differs = ~torch.isclose(tally, expected.tally, rtol=1e-5, atol=1e-5)
        assert differs.any(-1).sum() <= 1 + 1e-4 * operands.weights.shape[2] * tally[..., 0].numel()
    else:
        torch.testing.assert_close(10 * tally, 10 * expected.tally, **close)


def check_linear(seed):
    """The inputs are of the kind that 8 bits hold exactly, so nothing but the sums is rounded."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    rows = chance.choice([0, 1, 2, 3, 5, 6, 13, 150])
    inputs = chance.choice([1, 31, 32, 100, 2048])
    outputs = chance.choice([1, 17, 32, 70, 256])
    bits = (8, 4)[seed % 2]
    weight = quantized_weights.quantize_matrix(torch.randn(outputs, inputs), bits)
    if chance.random() < 0.3:  # as a checkpoint's may be
        scales = weight.scales.view(torch.bfloat16).half()
        weight = weight._replace(scales=scales.view(torch.uint16))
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
    count, size, width = (chance.choice([1, 7, 48, 65, 130]) for _ in range(3))
    some, keys = (torch.randint(-2, 3, (2, n, width)).float() for n in (count, size))
    norms = torch.where(torch.rand(2, size) < chance.choice([0, 0.5]), FAR, keys.square().sum(-1))
    operands = some, keys, norms, torch.randint(size + 1, (2, count))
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


def check_store(seed):
    """A number that lies between two levels may take either, so the slots are compared decoded."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    bits = (8, 4)[seed % 2]
    rows, heads, tokens, width = pick([1, 3]), pick([1, 2]), pick([1, 5]), pick([2, 6, 64, 80, 96])
    packed, scales = quantize.encode(torch.randn(2, rows, heads, 9, width), bits)
    real = slots.real_tokens(torch.empty(rows, tokens), torch.randint(tokens + 1, (rows,)))
    index = slots.slot_index(real, torch.randint(30, (rows,)), packed[0], chunk=9)
    new = torch.randn(rows * tokens, 2 * heads, width) * pick([0, 1e-3, 1, 1e7])
    given = (*new.chunk(2, 1), index, real, bits, pick([False, True]))
    expected = packed.clone(), scales.clone()
    operators.store(*expected[0], *expected[1], *given)
    operators.NATIVE_STORE(*packed, *scales, *given)
    assert (packed != expected[0]).sum() <= 2
    assert (scales != expected[1]).sum() <= 2
    torch.testing.assert_close(scales, expected[1], rtol=2e-2, atol=1e-7)


def check_eviction_steps(seed):
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    bits = (8, 4)[seed % 2]
    heads, size, count, width = pick([1, 3]), pick([1, 50]), pick([1, 70]), pick([2, 6, 64, 80])
    packed, scales = quantize.encode(torch.randn(heads, size, width), bits)
    decoded = quantize.decode(packed, scales, bits, torch.float32)
    assert torch.equal(operators.NATIVE_DECODE(packed, scales, bits), decoded)
    chosen = torch.randint(size, (heads, count))
    assert torch.equal(operators.NATIVE_TAKE(packed, chosen), evicting.take_slots(packed, chosen))
    x = torch.randn(heads, count, width)
    expected = evicting.sum_by_target(x.double(), chosen).float()
    torch.testing.assert_close(operators.NATIVE_POOL(x, chosen), expected, rtol=0, atol=2e-5)


CHECKS = (
    check_attention,
    check_formula,
    check_linear,
    check_streamed,
    check_gaps,
    check_packed,
    check_store,
    check_eviction_steps,
)
OPERATORS = [x for x in vars(operators).values() if isinstance(x, torch._ops.OpOverload)]


def has_kernels():
    return all(torch._C._dispatch_has_kernel_for_dispatch_key(x.name(), "CPU") for x in OPERATORS)


if __name__ == "__main__":
    torch.ops.load_library(sys.argv[1])
    torch.set_num_threads(2)
    assert has_kernels()
    for seed in range(int(sys.argv[2])):
        for check in CHECKS:
            check(seed)
