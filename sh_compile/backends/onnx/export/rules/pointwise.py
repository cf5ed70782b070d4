"""Rules for operations on one element at a time."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .translator import RULES, Translator, rule

UNARY = {
    "abs": "Abs", "ceil": "Ceil", "cos": "Cos", "erf": "Erf", "exp": "Exp", "floor": "Floor",
    "log": "Log", "neg": "Neg", "reciprocal": "Reciprocal", "relu": "Relu", "round": "Round",
    "sigmoid": "Sigmoid", "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt", "tanh": "Tanh",
}  # fmt: skip
BINARY = {
    "maximum": "Max", "clamp_min": "Max", "minimum": "Min", "clamp_max": "Min", "pow": "Pow",
    "remainder": "Mod",
}  # fmt: skip
COMPARISONS = {
    "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip
LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}


def _promoted(kind: str, t: Translator, out: Tensor, *operands: Any) -> Any:
    if out.is_complex() or (kind == "Mod" and out.is_floating_point()):
        return NotImplemented
    return t(kind, *(t.of(x, out.dtype) for x in operands))


def _compare(kind: str, t: Translator, out: Tensor, a: Tensor, b: Any) -> Any:
    dtype = torch.promote_types(torch.result_type(a, b), torch.int32)
    return t(kind, t.of(a, dtype), t.of(b, dtype))


def _logic(kind: str, t: Translator, out: Tensor, *operands: Any) -> Any:
    return _promoted(kind if out.dtype == torch.bool else f"Bitwise{kind}", t, out, *operands)


RULES |= {name: functools.partial(_promoted, kind) for name, kind in (UNARY | BINARY).items()}
RULES |= {name: functools.partial(_compare, kind) for name, kind in COMPARISONS.items()}
for _prefix in ("bitwise", "logical"):
    RULES |= {f"{_prefix}_{name}": functools.partial(_logic, kind) for name, kind in LOGIC.items()}


@rule("ne")
def _(t: Translator, out: Tensor, a: Tensor, b: Any) -> Any:
    return t("Not", _compare("Equal", t, out, a, b))


def _sum(kind: str, t: Translator, out: Tensor, a: Any, b: Any, alpha: float) -> Any:
    a = t.of(a, out.dtype)
    b = t.of(b, out.dtype)
    return t(kind, a, b if alpha == 1 else t("Mul", b, t.of(alpha, out.dtype)))


RULES["add"] = functools.partial(_sum, "Add")
RULES["sub"] = functools.partial(_sum, "Sub")
RULES["rsub"] = lambda t, out, a, b, alpha: _sum("Sub", t, out, b, a, alpha)


@rule("mul")
def _(t: Translator, out: Tensor, a: Any, b: Any) -> Any:
    is_complex = [isinstance(x, Tensor) and x.is_complex() for x in (a, b)]
    x = t.of(a, out.dtype)
    y = t.of(b, out.dtype)
    if all(is_complex):
        (p, q), (r, s) = (t("Split", z, outputs=2, axis=-1, num_outputs=2) for z in (x, y))
        real = t("Sub", t("Mul", p, r), t("Mul", q, s))
        imaginary = t("Add", t("Mul", p, s), t("Mul", q, r))
        return t("Concat", real, imaginary, axis=-1)
    if any(is_complex):
        x = x if is_complex[0] else t("Unsqueeze", x, t.sizes([-1]))
        y = y if is_complex[1] else t("Unsqueeze", y, t.sizes([-1]))
    if not isinstance(b, Tensor | torch.SymInt) and b == 1:
        return x
    return t("And" if out.dtype == torch.bool else "Mul", x, y)


@rule("div")
def _(t: Translator, out: Tensor, a: Any, b: Any, rounding: str | None = None) -> Any:
    x = t.of(a, out.dtype)
    y = t.of(b, out.dtype)
    if not out.is_floating_point():  # Div rounds integers towards zero
        return t("Div", t("Sub", x, t("Mod", x, y)) if rounding == "floor" else x, y)
    if rounding == "trunc":
        return NotImplemented
    return t("Floor", t("Div", x, y)) if rounding else t("Div", x, y)


RULES["floor_divide"] = lambda t, out, a, b: RULES["div"](t, out, a, b, "floor")
RULES["rsqrt"] = lambda t, out, x: t("Reciprocal", t("Sqrt", t.of(x, out.dtype)))
RULES["trunc"] = lambda t, out, x: t("Mul", t("Sign", x), t("Floor", t("Abs", x)))
RULES["silu"] = lambda t, out, x: t("Mul", x, t("Sigmoid", x))
RULES["log1p"] = lambda t, out, x: t("Log", t("Add", x, t.of(1, out.dtype)))
RULES["expm1"] = lambda t, out, x: t("Sub", t("Exp", x), t.of(1, out.dtype))
RULES["softplus"] = lambda t, out, x, beta, _: t("Softplus", x) if beta == 1 else NotImplemented


@rule("gelu")
def _(t: Translator, out: Tensor, x: Tensor, approximate: str) -> Any:
    """Emit the patterns of nodes that ONNX Runtime fuses into one GELU."""
    n = functools.partial(t.of, dtype=out.dtype)
    if approximate == "tanh":
        cubic = t("Add", x, t("Mul", t("Pow", x, n(3)), n(0.044715)))
        gate = t("Tanh", t("Mul", cubic, n(math.sqrt(2 / math.pi))))
    else:
        gate = t("Erf", t("Div", x, n(math.sqrt(2))))
    return t("Mul", t("Mul", x, n(0.5)), t("Add", gate, n(1)))


@rule("clamp")
def _(t: Translator, out: Tensor, x: Tensor, low: Any, high: Any) -> Any:
    value = t.of(x, out.dtype)
    if out.is_floating_point() and all(isinstance(bound, int | float) for bound in (low, high)):
        return t("Clip", value, t.of(low, out.dtype), t.of(high, out.dtype))
    for kind, bound in (("Max", low), ("Min", high)):
        value = value if bound is None else t(kind, value, t.of(bound, out.dtype))
    return value


@rule("where")
def _where(t: Translator, out: Tensor, condition: Tensor, a: Any, b: Any) -> Any:
    a = t.of(a, out.dtype)
    b = t.of(b, out.dtype)
    if out.dtype == torch.bool:  # Where does not take bool
        return t("Or", t("And", condition, a), t("And", t("Not", condition), b))
    return t("Where", condition, a, b)


RULES["masked_fill"] = lambda t, out, x, mask, value: _where(t, out, mask, value, x)
