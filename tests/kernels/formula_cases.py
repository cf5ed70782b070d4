"""Random score formulas, for the C++ kernel's interpreter."""

import random

import torch

from sh_compile.kernels import FUSED_ATTENTION, kernels_compute
from sh_compile.kernels.operands import attend_in_aten
from sh_compile.ops.formula import parse
from .triton_cases import AttentionCase, attention_operands

CASE = AttentionCase(torch.float32, heads=2, group=2, tokens=3, older=14, free=2, key_width=2)

# A grammar, in which F, I and B stand for a float, an integer and a truth. The first list of each
# has its leaves. No operand of a comparison or a rounding has been rounded in another way.
GRAMMAR = {
    "F": (
        ["score", "score", "0.375", "-2.0", "1e-05", "-1.5e+03", "table(0, head)"],
        "add(F,F) sub(F,I) sub(I,F) mul(F,F) mul(B,F) div(F,3) div(I,7) neg(F) abs(F) float(I) "
        "float(B) minimum(F,F) maximum(I,F) where(B,F,F) where(B,I,F) bfloat16(F) bfloat16(I) "
        "float16(F) float16(I) table(1,I,I) float(table(2,I)) float(table(3,I,head))",
    ),
    "I": (
        ["query", "key", "key", "head", "3", "-5", "sub(query, key)", "5000000000"],
        "add(I,I) sub(I,I) mul(I,I) add(B,I) neg(I) abs(I) int(B) int(I) minimum(I,I) "
        "maximum(I,I) floor_divide(I,7) floor_divide(I,-3) remainder(I,5) remainder(I,-4) "
        "bitwise_and(I,I) bitwise_xor(I,I) bitwise_not(I) where(B,I,I) int8(I) uint8(I) "
        "int16(I) int32(I) table(4,I)",
    ),
    "B": (
        ["True", "False", "lt(score, 0.5)", "gt(key, sub(query, 50))"],
        "eq(I,I) ne(I,I) le(I,I) ge(F,I) gt(F,F) lt(I,F) ne(F,F) eq(B,B) bool(I) bool(F) "
        "logical_not(B) logical_not(I) bitwise_not(B) bitwise_and(B,B) bitwise_or(B,B) "
        "bitwise_xor(B,B) where(B,B,B) table(5,I,I)",
    ),
}


def random_formula(chance, kind, depth):
    leaves, calls = GRAMMAR[kind]
    if depth == 0 or chance.random() < 0.1:
        return chance.choice(leaves)
    call = chance.choice(calls.split()).replace(",", ", ")
    return "".join(random_formula(chance, x, depth - 1) if x in GRAMMAR else x for x in call)


def check_formula(seed):
    """Against ATen in float32, on scores that are exact, so that both round and compare alike."""
    chance = random.Random(seed)
    operands = attention_operands(CASE)
    torch.manual_seed(seed)
    tables = [
        torch.randn(4),
        torch.randn(5, 300),
        torch.randn(9).half(),
        torch.randn(7, 4).bfloat16(),
        torch.randint(-9, 9, (240,)),
        torch.rand(6, 250) < 0.5,
    ]
    inner = random_formula(chance, "F", depth=3)
    score = chance.choice([f"add(score, {inner})", f"mul(tanh(add({inner}, score)), 3.0)"])
    assert kernels_compute(parse(score), tables), score
    # With a window of 1, a query's log-sum-exp is the formula's value for its own key.
    operands = operands._replace(
        query=(4 * operands.query).round(),
        keys=[(4 * operands.keys[0]).round()],
        scale=1 / 16,
        bias=None,
        score=score,
        tables=tables,
        window=chance.choice([None, 1]),
    )
    *_, ours = FUSED_ATTENTION(*operands)
    expected = attend_in_aten(operands).log_sum
    # Both hide a key by -1e30, each in its own way.
    ours, expected = ours.clamp_min(-1e29), expected.clamp_min(-1e29)
    is_infinite = ~expected.isfinite()
    assert not ours[is_infinite].isfinite().any(), score
    torch.testing.assert_close(
        ours[~is_infinite], expected[~is_infinite], rtol=1e-5, atol=1e-5, msg=score
    )
