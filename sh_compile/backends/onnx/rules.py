"""ATen operations in standard ONNX, in forms that both the CPU and the CUDA provider run.

A rule gets the operation's fake result and all its arguments, and returns the ONNX values, or
``NotImplemented`` to have it decomposed. A complex tensor is a real one with a last dimension of 2.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from ...ops.products import BY_GROUP
from .builder import Builder, Size, expression

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def shape_of(x: Tensor) -> list[Size]:
    return [*x.shape, 2] if x.is_complex() else list(x.shape)


def same_shape(a: Tensor, b: Tensor) -> bool:
    return list(map(expression, a.shape)) == list(map(expression, b.shape))


class Translator:
    """A builder whose operands may be tensors and Python numbers."""

    def __init__(self, builder: Builder, value: Callable[[Tensor], ir.Value]) -> None:
        self.builder, self._value = builder, value
        self.sizes, self.constant = builder.sizes, builder.constant

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        values = [self._value(x) if isinstance(x, Tensor) else x for x in inputs]
        return self.builder.op(kind, *values, **attributes)

    def of(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        if not isinstance(x, Tensor | ir.Value):
            return self.constant(x, dtype or torch.int64)
        value = self._value(x) if isinstance(x, Tensor) else x
        return value if dtype is None else self.builder.cast(value, dtype.to_real())

    def typed(self, value: ir.Value, like: Tensor) -> ir.Value:
        value.dtype = from_torch_dtype(like.dtype.to_real())
        self.builder.shapes[value] = list(map(expression, shape_of(like)))
        return value

    def shaped(self, x: Any, out: Tensor) -> ir.Value:
        return self.builder.reshape(self.of(x), shape_of(out))

    def slice(self, x: Any, dim: int, start: Size, end: Size, step: int = 1) -> ir.Value:
        return self("Slice", x, *(self.sizes([n]) for n in (start, end, dim, step)))


# One element at a time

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
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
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
    a, b = t.of(a, out.dtype), t.of(b, out.dtype)
    return t(kind, a, b if alpha == 1 else t("Mul", b, t.of(alpha, out.dtype)))


RULES["add"], RULES["sub"] = functools.partial(_sum, "Add"), functools.partial(_sum, "Sub")
RULES["rsub"] = lambda t, out, a, b, alpha: _sum("Sub", t, out, b, a, alpha)


@rule("mul")
def _(t: Translator, out: Tensor, a: Any, b: Any) -> Any:
    is_complex = [isinstance(x, Tensor) and x.is_complex() for x in (a, b)]
    x, y = t.of(a, out.dtype), t.of(b, out.dtype)
    if all(is_complex):
        (p, q), (r, s) = (t("Split", z, outputs=2, axis=-1, num_outputs=2) for z in (x, y))
        real, imaginary = (
            t("Sub", t("Mul", p, r), t("Mul", q, s)),
            t("Add", t("Mul", p, s), t("Mul", q, r)),
        )
        return t("Concat", real, imaginary, axis=-1)
    if any(is_complex):
        x, y = (
            z if c else t("Unsqueeze", z, t.sizes([-1]))
            for z, c in zip((x, y), is_complex, strict=True)
        )
    if not isinstance(b, Tensor | torch.SymInt) and b == 1:
        return x
    return t("And" if out.dtype == torch.bool else "Mul", x, y)


@rule("polar")
def _(t: Translator, out: Tensor, length: Tensor, angle: Tensor) -> Any:
    parts = [t("Mul", length, t(kind, angle)) for kind in ("Cos", "Sin")]
    return t("Concat", *(t("Unsqueeze", part, t.sizes([-1])) for part in parts), axis=-1)


@rule("div")
def _(t: Translator, out: Tensor, a: Any, b: Any, rounding: str | None = None) -> Any:
    x, y = t.of(a, out.dtype), t.of(b, out.dtype)
    if not out.is_floating_point():  # Div rounds integers towards zero
        return t("Div", t("Sub", x, t("Mod", x, y)) if rounding == "floor" else x, y)
    if rounding == "trunc":
        return NotImplemented
    return t("Floor", t("Div", x, y)) if rounding else t("Div", x, y)


RULES["floor_divide"] = lambda t, out, a, b: RULES["div"](t, out, a, b, "floor")
RULES["rsqrt"] = lambda t, out, x: t("Reciprocal", t("Sqrt", t.of(x, out.dtype)))
RULES["silu"] = lambda t, out, x: t("Mul", x, t("Sigmoid", x))
RULES["log1p"] = lambda t, out, x: t("Log", t("Add", x, t.of(1, out.dtype)))
RULES["expm1"] = lambda t, out, x: t("Sub", t("Exp", x), t.of(1, out.dtype))
RULES["softplus"] = lambda t, out, x, beta, _: t("Softplus", x) if beta == 1 else NotImplemented


@rule("gelu")
def _(t: Translator, out: Tensor, x: Tensor, approximate: str) -> Any:
    """Spelled as ONNX Runtime's fusions expect."""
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
    for kind, bound in (("Max", low), ("Min", high)):
        value = value if bound is None else t(kind, value, t.of(bound, out.dtype))
    return value


@rule("where")
def _where(t: Translator, out: Tensor, condition: Tensor, a: Any, b: Any) -> Any:
    a, b = t.of(a, out.dtype), t.of(b, out.dtype)
    if out.dtype == torch.bool:  # Where does not take bool
        return t("Or", t("And", condition, a), t("And", t("Not", condition), b))
    return t("Where", condition, a, b)


RULES["masked_fill"] = lambda t, out, x, mask, value: _where(t, out, mask, value, x)


# Making and moving data


@rule("clone", "alias", "detach", "detach_", "contiguous", "lift_fresh", "lift_fresh_copy",
      "to", "_to_copy", "type_as", "view_as_real", "view_as_complex", "convert_element_type")  # fmt: skip
def _(t: Translator, out: Tensor, x: Tensor, *_: Any) -> Any:
    return t.of(x, out.dtype)


@rule("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _(t: Translator, out: Tensor, x: Tensor, *how: Any) -> Any:
    if isinstance(how[0] if how else None, torch.dtype):
        return NotImplemented
    return t.of(x) if same_shape(x, out) else t.shaped(x, out)


@rule("expand")
def _(t: Translator, out: Tensor, x: Tensor, *_: Any) -> Any:
    return t.of(x) if same_shape(x, out) else t("Expand", x, t.sizes(shape_of(out)))


@rule("permute")
def _permute(t: Translator, out: Tensor, x: Tensor, order: Sequence[int]) -> Any:
    order = [dim % x.ndim for dim in order]
    if (moved := [dim for dim in order if expression(x.shape[dim]) != 1]) == sorted(moved):
        return t.shaped(x, out)
    return t("Transpose", x, perm=order + [x.ndim] * x.is_complex())


@rule("transpose", "t")
def _(t: Translator, out: Tensor, x: Tensor, a: int = 0, b: int = -1) -> Any:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return _permute(t, out, x, order)


@rule("slice")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    if same_shape(x, out):
        return t.of(x)
    start, end = 0 if start is None else start, 2**62 if end is None else end
    return t.slice(x, dim % x.ndim, start, end, step)


RULES["select"] = lambda t, out, x, dim, index: t("Gather", x, t.of(index), axis=dim % x.ndim)
RULES["index_select"] = lambda t, out, x, dim, index: t("Gather", x, index, axis=dim % x.ndim)
RULES["embedding"] = lambda t, out, table, index, *_: t("Gather", table, index)
RULES["gather"] = lambda t, out, x, dim, index, _: t("GatherElements", x, index, axis=dim)
RULES["write_slots"] = lambda t, out, state, index, new: t("ScatterND", state, index, new)


@rule("split", "split_with_sizes")
def _(t: Translator, out: list[Tensor], x: Tensor, sizes: Any, dim: int) -> Any:
    lengths = t.sizes([part.shape[dim] for part in out])
    return t("Split", x, lengths, outputs=len(out), axis=dim % x.ndim)


@rule("cat")
def _(t: Translator, out: Tensor, parts: Sequence[Tensor], dim: int) -> Any:
    values = [t.of(part, out.dtype) for part in parts if 0 not in map(expression, part.shape)]
    return values[0] if len(values) == 1 else t("Concat", *values, axis=dim % out.ndim)


@rule("repeat")
def _(t: Translator, out: Tensor, x: Tensor, times: Sequence[Size]) -> Any:
    return t(
        "Tile",
        t.builder.reshape(t.of(x), [1] * (out.ndim - x.ndim) + list(x.shape)),
        t.sizes(times),
    )


@rule("flip")
def _(t: Translator, out: Tensor, x: Any, dims: Sequence[int]) -> Any:
    return functools.reduce(lambda y, dim: t.slice(y, dim % out.ndim, -1, -(2**62), -1), dims, x)


@rule("constant_pad_nd")
def _(t: Translator, out: Tensor, x: Tensor, pads: Sequence[Size], value: float) -> Any:
    axes = t.sizes([x.ndim - 1 - i for i in range(len(pads) // 2)])
    return t("Pad", x, t.sizes([*pads[::2], *pads[1::2]]), t.of(value, out.dtype), axes)


@rule("index")
def _(t: Translator, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """One Gather, on the indexed dimensions joined."""
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    first, last = used[0][0], used[-1][0] + 1
    if last - first != len(used) or any(index.dtype == torch.bool for _, index in used):
        return NotImplemented
    if len(used) == 1:
        return t("Gather", x, used[0][1], axis=first)
    flat = t.of(0)
    for dim, index in used:
        size = t.of(x.shape[dim])
        flat = t("Add", t("Mul", flat, size), t("Mod", t.of(index, torch.int64), size))
    joined = [*x.shape[:first], math.prod(x.shape[first:last]), *shape_of(x)[last:]]
    return t("Gather", t.builder.reshape(t.of(x), joined), flat, axis=first)


@rule("slice_scatter")
def _(t: Translator, out: Tensor, x: Tensor, new: Tensor, dim: int, *bounds: int | None) -> Any:
    size = int(x.shape[dim])
    order = list(range(size))
    order[slice(*bounds)] = range(size, size + int(new.shape[dim]))
    return t("Gather", t("Concat", x, t.of(new, out.dtype), axis=dim), t.sizes(order), axis=dim)


@rule("scatter")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, index: Tensor, new: Any, *how: Any) -> Any:
    if how:
        return NotImplemented
    updates = t("Expand", t.of(new, out.dtype), t.sizes(index.shape))
    return t("ScatterElements", x, index, updates, axis=dim)


@rule("scatter_add")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Any:
    return t("ScatterElements", x, index, new, axis=dim, reduction="add")


def _filled(t: Translator, out: Tensor, value: Any) -> Any:
    return (
        t("Expand", t.of(value, out.dtype), t.sizes(out.shape))
        if out.ndim
        else t.of(value, out.dtype)
    )


RULES["scalar_tensor"] = lambda t, out, value, *_: _filled(t, out, value)
RULES["full"] = RULES["full_like"] = lambda t, out, _, value, *__: _filled(t, out, value)
RULES["new_full"] = lambda t, out, _, __, value, *___: _filled(t, out, value)
for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    for _form in (_name, f"new_{_name}", f"{_name}_like"):
        RULES[_form] = lambda t, out, *_, value=_value: _filled(t, out, value)


@rule("arange")
def _(t: Translator, out: Tensor, *arguments: Any) -> Any:
    bounds = arguments[:-4]  # the rest say where the tensor goes
    start, end, step = (*([0, *bounds] if len(bounds) == 1 else bounds), 1)[:3]
    dtype = torch.float32 if float in map(type, bounds) else torch.int64
    return t.of(t("Range", *(t.of(x, dtype) for x in (start, end, step))), out.dtype)


# Along a dimension


def _axes(t: Translator, x: Tensor, dims: Any) -> ir.Value:
    return t.sizes([dims] if isinstance(dims, int) else dims or range(x.ndim))


def _reduce(kind: str, t: Translator, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> Any:
    return t(kind, t.of(x, out.dtype), _axes(t, x, dims), keepdims=int(out.ndim == x.ndim))


REDUCTIONS = {"sum": "Sum", "mean": "Mean", "amax": "Max", "amin": "Min", "prod": "Prod"}
RULES |= {name: functools.partial(_reduce, f"Reduce{kind}") for name, kind in REDUCTIONS.items()}
RULES["cumsum"] = lambda t, out, x, dim, _: t("CumSum", t.of(x, out.dtype), t.of(dim))
RULES["softmax"] = RULES["_softmax"] = lambda t, out, x, dim, _: t(
    "Softmax", t.of(x, out.dtype), axis=dim
)


@rule("logsumexp")
def _(t: Translator, out: Tensor, x: Tensor, dims: Any, keepdim: bool) -> Any:
    axes = _axes(t, x, dims)
    top = t("ReduceMax", x, axes)  # ReduceLogSumExp does not subtract it on every provider
    return t.shaped(t("Add", top, t("Log", t("ReduceSum", t("Exp", t("Sub", x, top)), axes))), out)


def _top(t: Translator, x: Tensor, count: Size, dim: int, largest: bool) -> list[ir.Value]:
    """TopK is stable, and unlike ArgMin it runs on CUDA for integers too."""
    return t("TopK", x, t.sizes([count]), outputs=2, axis=dim, largest=int(largest))


def _extreme(largest: bool, t: Translator, out: Any, x: Tensor, dim: Any = None, *_: Any) -> Any:
    if not isinstance(dim, int):
        return (
            NotImplemented
            if dim is not None
            else _reduce(f"Reduce{'Max' if largest else 'Min'}", t, out, x)
        )
    values, indices = _top(t, x, 1, dim, largest)
    if isinstance(out, Tensor):
        return t.shaped(indices, out)
    return t.shaped(values, out[0]), t.shaped(indices, out[1])


RULES["max"] = RULES["argmax"] = functools.partial(_extreme, True)
RULES["min"] = RULES["argmin"] = functools.partial(_extreme, False)
RULES["topk"] = lambda t, out, x, count, dim, largest, _: _top(t, x, count, dim, largest)


@rule("sort")
def _(t: Translator, out: Any, x: Tensor, *how: Any) -> Any:
    dim, descending = how[-2:]
    return _top(t, x, x.shape[dim], dim, descending)


# Layers

RULES["matmul"] = RULES["bmm"] = RULES["mm"] = lambda t, out, a, b: t("MatMul", a, b)


@rule("baddbmm")
def _(t: Translator, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    return t("Add", t("MatMul", a, b), bias) if beta == alpha == 1 else NotImplemented


@rule("einsum")
def _(t: Translator, out: Tensor, equation: str, operands: Sequence[Tensor], _: Any) -> Any:
    if equation != BY_GROUP:
        return NotImplemented
    x, matrices = operands
    rows, heads, group, tokens, width = x.shape
    if group > 4:
        return t.shaped(
            t("MatMul", t.builder.reshape(t.of(x), [rows, heads, group * tokens, width]), matrices),
            out,
        )
    # ONNX Runtime streams a matrix past one row but copies it for several, so broadcast a few.
    shape, value = [rows, heads, 1, *matrices.shape[2:]], t.of(matrices)
    producer = value.producer()
    if (
        producer
        and producer.op_type == "Transpose"
        and list(producer.attributes["perm"].value) == [0, 1, 3, 2]
    ):
        # Only a Transpose directly before a MatMul is fused into it.
        stored = t.builder.reshape(producer.inputs[0], [*shape[:3], shape[4], shape[3]])
        return t("MatMul", x, t("Transpose", stored, perm=[0, 1, 2, 4, 3]))
    return t("MatMul", x, t.builder.reshape(value, shape))


@rule("linear")
def _(t: Translator, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    # Gemm reads a weight as it is stored. MatMul would need a transposed copy of a tied one.
    rows = t.builder.reshape(t.of(x), [math.prod(x.shape[:-1]), x.shape[-1]])
    return t.shaped(t("Gemm", rows, weight, *([] if bias is None else [bias]), transB=1), out)


@rule("addmm")
def _(t: Translator, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    return t("Gemm", a, b, bias, alpha=float(alpha), beta=float(beta))


def _gain(t: Translator, x: Tensor, shape: Sequence[int], weight: Tensor | None) -> Any:
    return (
        t.builder.weight(torch.ones(shape, dtype=x.dtype))
        if weight is None
        else t.of(weight, x.dtype)
    )


@rule("layer_norm")
def _(
    t: Translator, out: Tensor, x: Tensor, shape: Any, weight: Any, bias: Any, eps: float, _: Any
) -> Any:
    terms = [_gain(t, x, shape, weight), *([] if bias is None else [t.of(bias, x.dtype)])]
    return t("LayerNormalization", x, *terms, axis=-len(shape), epsilon=eps)


@rule("rms_norm")
def _(t: Translator, out: Tensor, x: Tensor, shape: Any, weight: Any, eps: float | None) -> Any:
    """Spelled as ONNX Runtime's fusion expects."""
    n = functools.partial(t.of, dtype=torch.float32)
    mean = t("ReduceMean", t("Pow", n(x), n(2)), t.sizes(range(-len(shape), 0)))
    root = t("Sqrt", t("Add", mean, n(torch.finfo(torch.float32).eps if eps is None else eps)))
    return t("Mul", t.of(t("Div", n(x), root), out.dtype), _gain(t, x, shape, weight))


@rule("conv1d")
def _(t: Translator, out: Tensor, x: Tensor, weight: Tensor, bias: Any, *how: Any) -> Any:
    strides, pads, dilations, groups = how
    if isinstance(pads, str):
        return NotImplemented
    inputs = [x, weight, *([] if bias is None else [bias])]
    return t(
        "Conv", *inputs, strides=strides, pads=[*pads, *pads], dilations=dilations, group=groups
    )
