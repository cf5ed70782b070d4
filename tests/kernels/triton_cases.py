"""Random operands for the Triton kernels, and what to expect of them.

As a program, it checks the kernels in Triton's interpreter:
``TRITON_INTERPRET=1 python -m tests.kernels.triton_cases EXAMPLES [PATTERN]``. It takes so many
random examples, and the named cases that match the pattern.
"""

import re
import sys
from dataclasses import dataclass, replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from sh_compile.kernels.gpu import attention, linear
from sh_compile.kernels.operands import AttentionOperands, attend_in_aten
from sh_compile.layout import RECENT
from sh_compile.ops import quantize
from sh_compile.ops.experts import NOBODY
from sh_compile.ops.formula import parse, tabulate_heads
from sh_compile.ops.quantized_weights import QuantizedWeight, quantize_matrix, quantized_linear

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# SLOPES and HEADS stand for lists with a value for each query head.
FORMULAS = {
    "plain": "score",
    "soft cap": "mul(tanh(mul(score, 0.2)), 5.0)",
    "ALiBi": "sub(score, mul(SLOPES, float(sub(query, key))))",
    "BLOOM's ALiBi": "add(score, bfloat16(mul(SLOPES, float(sub(add(key, 1), 1)))))",
    "MPT's ALiBi": "add(score, table(0, HEADS, add(key, maximum(0, add(mul(query, -1), 255)))))",
    "stripes": "where(bitwise_or(eq(remainder(sub(key, query), 3), 1), "
    "logical_not(gt(floor_divide(sub(key, query), 7), -20))), -inf, div(score, 1.5))",
}


@dataclass(frozen=True)
class AttentionCase:
    storage: torch.dtype | int = torch.float16  # or the bits of quantized slots
    rows: int = 1
    heads: int = 2
    group: int = 3
    tokens: int = 1
    older: int = 70  # slots that are filled before the step
    free: int = 5  # and after it
    key_width: int = 32
    value_width: int = 32  # 0 if the keys serve as values, as in latent attention
    is_ring: bool = False
    has_bias: bool = True
    outliers: int = 0
    counters: int = 1
    fades: bool = True
    below_uniform: bool = False
    formula: str = "plain"
    window: int | None = None
    span: int | None = None
    split_blocks: int = 1
    seed: int = 0


FEATURES = {
    "float32": AttentionCase(torch.float32),
    "float16": AttentionCase(torch.float16),
    "bfloat16": AttentionCase(torch.bfloat16),
    "8 bits": AttentionCase(8),
    "4 bits and residuals": AttentionCase(4, key_width=128),
    "outliers": AttentionCase(8, outliers=3),
    "a ring": AttentionCase(is_ring=True, window=70),
    "a ring at 4 bits, with outliers": AttentionCase(4, is_ring=True, window=70, outliers=2),
    "a window and a span": AttentionCase(window=30, span=50),
    "no votes and no bias": AttentionCase(counters=0, has_bias=False),
    "Scissorhands": AttentionCase(below_uniform=True, counters=3, fades=False),
    "odd widths": AttentionCase(4, key_width=80, value_width=6),
    "latents": AttentionCase(heads=1, group=20, key_width=576, value_width=0),
    **{name: AttentionCase(formula=name) for name in FORMULAS if name != "plain"},
}
# Each in decode and in prefill. Every case also checks the normalizer, which is what sinks need.
NAMED_CASES = {
    f"{name}, {kind}": replace(case, tokens=1 if kind == "decode" else 70 // case.group)
    for name, case in FEATURES.items()
    for kind in ("decode", "prefill")
}

WIDTHS = [2, 6, 16, 24, 64, 80, 96, 128, 192, 272]
attention_cases = st.builds(
    AttentionCase,
    storage=st.sampled_from([*FLOATS, 8, 4]),
    rows=st.integers(1, 2),
    heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 8, 19]),
    tokens=st.sampled_from([1, 1, 2, 5, 23]),
    older=st.integers(0, 200),
    free=st.integers(0, 70),
    key_width=st.sampled_from(WIDTHS),
    value_width=st.sampled_from([0, *WIDTHS]),
    is_ring=st.booleans(),
    has_bias=st.booleans(),
    outliers=st.sampled_from([0, 1, 18]),
    counters=st.sampled_from([1, 3, 0]),
    fades=st.booleans(),
    below_uniform=st.booleans(),
    formula=st.sampled_from(list(FORMULAS)),
    window=st.sampled_from([None, 1, 30]),
    span=st.sampled_from([None, 50]),
    split_blocks=st.integers(1, 3),
    seed=st.integers(0, 2**16),
)


def attention_operands(case):
    torch.manual_seed(case.seed)
    bits = case.storage if case.storage in (8, 4) else None
    rows, heads, tokens = case.rows, case.heads, case.tokens
    query_heads = heads * case.group
    slots = case.older + tokens + case.free
    runs = [slots - tokens, tokens] if case.is_ring and slots > tokens else [slots]
    counters = 0 if case.is_ring else case.counters
    outliers = case.outliers if bits else 0

    def stored(width):
        vectors = torch.randn(rows, heads, slots, width)
        if bits is None:
            return vectors.to(case.storage).split(runs, 2), []
        packed, scales = quantize.encode(vectors, bits)
        return packed.split(runs, 2), scales.split(runs, 2)

    keys, key_scales = stored(case.key_width)
    values, value_scales = stored(case.value_width) if case.value_width else (keys, key_scales)

    # Older tokens with gaps, the step's own, and free slots. A ring has them in any order.
    reads_positions = case.formula != "plain" or case.below_uniform
    start = torch.randint(230, 240 if reads_positions else 2**30, (rows, 1))
    own_heads = 1 if case.is_ring else heads
    gaps = -1 - torch.rand(rows, own_heads, max(case.older, 230)).argsort(-1)[..., : case.older]
    offsets = torch.cat([gaps, torch.arange(tokens + case.free).expand(rows, own_heads, -1)], -1)
    if case.is_ring:
        offsets = offsets[..., torch.randperm(slots)]

    text = FORMULAS[case.formula].replace("HEADS", str(list(range(query_heads))))
    text = text.replace("SLOPES", str(torch.rand(query_heads).mul(0.1).tolist()))
    tables = [torch.randn(query_heads, 256)] if "table" in text else []
    formula, per_head = tabulate_heads(parse(text), first=len(tables))

    query = torch.randn(query_heads, rows * tokens, case.key_width).transpose(0, 1)
    residuals = 0.1 * torch.randn(rows, heads, RECENT + tokens, case.key_width).half()
    return AttentionOperands(
        query=query if bits else query.to(case.storage),
        query_positions=start + torch.arange(tokens),
        keys=list(keys),
        values=list(values),
        key_scales=list(key_scales),
        value_scales=list(value_scales),
        residuals=residuals if bits == 4 else None,
        outliers=torch.randn(rows, heads, slots, outliers) if outliers else None,
        basis=torch.randn(heads, outliers, case.key_width) / outliers if outliers else None,
        key_positions=(start[..., None] + offsets).int(),
        bias=torch.rand(rows, heads, slots) if case.has_bias else None,
        tables=tables + per_head,
        tally=0.01 * torch.rand(rows, heads, slots, counters) if counters else None,
        weights=torch.rand(rows, counters, tokens) if counters else None,
        fade=torch.rand(rows, 1, 1, 1) if counters and case.fades else None,
        score=repr(formula),
        scale=1.5 * case.key_width**-0.5,
        bits=bits,
        window=case.window,
        span=case.span,
        below_uniform=case.below_uniform and counters > 0,
    )


def on(device, operands):
    return tree_map_only(torch.Tensor, lambda x: x.to(device), operands)


def check_attention(case, device):
    """Launch the kernels themselves, so that ATen cannot stand in, and compare in float64."""
    operands = attention_operands(case)
    variant = attention.Variant.of(operands)
    ours = attention.attend_in_triton(on(device, operands), variant, case.split_blocks)
    precise = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, operands
    )
    expected = attend_in_aten(precise)

    def assert_close(actual, wanted, tolerance):
        torch.testing.assert_close(
            actual.cpu().double(), wanted.double(), rtol=tolerance, atol=tolerance
        )

    # 16-bit values are multiplied by probabilities of their own type, as in the ATen lowering.
    is_16_bit = case.storage in (torch.float16, torch.bfloat16)
    assert_close(ours.output, expected.output, torch.finfo(case.storage).eps if is_16_bit else 1e-4)
    assert_close(ours.log_sum, expected.log_sum, 1e-4)
    if operands.below_uniform:  # a probability next to the threshold may vote either way
        differs = ~torch.isclose(ours.tally.cpu().double(), expected.tally.double(), 1e-5, 1e-5)
        assert differs.any(-1).sum() <= 1
    else:
        assert_close(100 * ours.tally, 100 * expected.tally, 1e-4)


@dataclass(frozen=True)
class LinearCase:
    dtype: torch.dtype
    bits: int
    rows: int
    inputs: int
    outputs: int
    experts: int  # 0 for a dense layer
    seed: int


linear_cases = st.builds(
    LinearCase,
    dtype=st.sampled_from(FLOATS),
    bits=st.sampled_from([8, 4]),
    rows=st.sampled_from([1, 2, 16, 17, 70]),
    inputs=st.sampled_from([1, 31, 32, 100, 300]),
    outputs=st.sampled_from([1, 17, 32, 70]),
    experts=st.sampled_from([0, 1, 3]),
    seed=st.integers(0, 2**16),
)


def check_linear(case, device):
    """Compare with a matmul in float64, by the weights as the ATen lowering dequantizes them."""
    torch.manual_seed(case.seed)
    x = torch.randn(case.rows, case.inputs).to(case.dtype)
    matrices = torch.randn(max(case.experts, 1), case.outputs, case.inputs) / case.inputs**0.5
    each = [quantize_matrix(matrix, case.bits) for matrix in matrices]
    if case.seed % 2:  # scales in float16, as a checkpoint's may be
        halves = [w.scales.view(torch.bfloat16).half().view(torch.uint16) for w in each]
        each = [QuantizedWeight(w.packed, half) for w, half in zip(each, halves, strict=True)]
    identity = torch.eye(case.inputs)
    dequantized = [quantized_linear(identity, *w, case.outputs).to(case.dtype) for w in each]
    results = torch.stack([x.double() @ matrix.double() for matrix in dequantized])
    if case.experts:
        weight = QuantizedWeight(*map(torch.stack, zip(*each, strict=True)))
        chosen = torch.randint(case.experts, (case.rows,))
        is_routed = torch.rand(case.rows) < 0.8
        expected = results[chosen, torch.arange(case.rows)] * is_routed[:, None]
        experts = torch.where(is_routed, chosen, NOBODY).to(device)
        variant = linear.Variant.of(x, weight, case.outputs)
        ours = linear.expert_linear_in_triton(x.to(device), on(device, weight), experts, variant)
    else:
        expected = results[0]
        variant = linear.Variant.of(x, each[0], case.outputs)
        ours = linear.linear_in_triton(x.to(device), on(device, each[0]), variant)
    assert ours.dtype == case.dtype
    rounding = torch.finfo(case.dtype).eps
    torch.testing.assert_close(ours.cpu().double(), expected, rtol=rounding, atol=1e-5)


def check_random_cases(device, examples):
    seeded = settings(derandomize=True, max_examples=examples, deadline=None, database=None)
    seeded(given(attention_cases, st.just(device))(check_attention))()
    seeded(given(linear_cases, st.just(device))(check_linear))()


if __name__ == "__main__":
    from . import interpreter

    interpreter.mend()
    np.seterr(all="ignore")
    for name, named_case in NAMED_CASES.items():
        if len(sys.argv) < 3 or re.search(sys.argv[2], name):
            print(name, flush=True)
            check_attention(named_case, "cpu")
    check_random_cases("cpu", int(sys.argv[1]))
