"""Rules for operations that make or move data."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..builder import Size, expression
from .translator import RULES, Translator, rule, same_shape, shape_of

PAST_THE_END = 2**62  # a bound for Slice, which clamps it to the dimension's size


@rule("clone", "alias", "detach", "detach_", "contiguous", "lift_fresh", "lift_fresh_copy")
@rule("to", "_to_copy", "type_as", "view_as_real", "view_as_complex", "convert_element_type")
def _(t: Translator, out: Tensor, x: Tensor, *_: Any) -> Any:
    return t.of(x, out.dtype)


@rule("reshape", "view", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
def _(t: Translator, out: Tensor, x: Tensor, *how: Any) -> Any:
    if isinstance(how[0] if how else None, torch.dtype):  # `view(dtype)` reinterprets the bits
        return NotImplemented
    return t.of(x) if same_shape(x, out) else t.shaped(x, out)


@rule("expand")
def _(t: Translator, out: Tensor, x: Tensor, *_: Any) -> Any:
    return t.of(x) if same_shape(x, out) else t("Expand", x, t.sizes(shape_of(out)))


@rule("permute")
def _permute(t: Translator, out: Tensor, x: Tensor, order: Sequence[int]) -> Any:
    perm = [dim % x.ndim for dim in order]
    if x.is_complex():  # the dimension of the real and imaginary parts stays last
        perm.append(x.ndim)
    return t("Transpose", x, perm=perm)


@rule("transpose", "t")
def _(t: Translator, out: Tensor, x: Tensor, a: int = 0, b: int = -1) -> Any:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return _permute(t, out, x, order)


@rule("slice")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, start: Any, end: Any, step: int) -> Any:
    if same_shape(x, out):
        return t.of(x)
    start = 0 if start is None else start
    end = PAST_THE_END if end is None else end
    return t.slice(x, dim % x.ndim, start, end, step)


@rule("roll")
def _(t: Translator, out: Tensor, x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Any:
    if not dims:
        return NotImplemented
    value = t.of(x)
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift % x.shape[dim]
        dim = dim % x.ndim
        value = t(
            "Concat", t.slice(value, dim, cut, PAST_THE_END), t.slice(value, dim, 0, cut), axis=dim
        )
    return value


RULES["select"] = lambda t, out, x, dim, index: t("Gather", x, t.of(index), axis=dim % x.ndim)
RULES["index_select"] = lambda t, out, x, dim, index: t("Gather", x, index, axis=dim % x.ndim)
RULES["embedding"] = lambda t, out, table, index, *_: t("Gather", table, index)
RULES["gather"] = lambda t, out, x, dim, index, _: t("GatherElements", x, index, axis=dim)
RULES["scatter_slots"] = lambda t, out, state, index, new: t("ScatterND", state, index, new)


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
    padded = t.builder.reshape(t.of(x), [1] * (out.ndim - x.ndim) + list(x.shape))
    return t("Tile", padded, t.sizes(times))


@rule("flip")
def _(t: Translator, out: Tensor, x: Any, dims: Sequence[int]) -> Any:
    return functools.reduce(
        lambda y, dim: t.slice(y, dim % out.ndim, -1, -PAST_THE_END, -1), dims, x
    )


@rule("constant_pad_nd")
def _(t: Translator, out: Tensor, x: Tensor, pads: Sequence[Size], value: float) -> Any:
    axes = t.sizes([x.ndim - 1 - i for i in range(len(pads) // 2)])
    return t("Pad", x, t.sizes([*pads[::2], *pads[1::2]]), t.of(value, out.dtype), axes)


@rule("index")
def _(t: Translator, out: Tensor, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Flatten the indexed dimensions into one, and emit a single Gather on that."""
    used = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    first = used[0][0]
    last = used[-1][0] + 1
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
    if same_shape(x, new):
        return t.of(new, out.dtype)
    size = int(x.shape[dim])
    order = list(range(size))
    order[slice(*bounds)] = range(size, size + int(new.shape[dim]))
    return t("Gather", t("Concat", x, t.of(new, out.dtype), axis=dim), t.sizes(order), axis=dim)


@rule("scatter")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, index: Tensor, new: Any, *how: Any) -> Any:
    if how:  # an overload with a reduction
        return NotImplemented
    updates = t("Expand", t.of(new, out.dtype), t.sizes(index.shape))
    return t("ScatterElements", x, index, updates, axis=dim)


@rule("scatter_add")
def _(t: Translator, out: Tensor, x: Tensor, dim: int, index: Tensor, new: Tensor) -> Any:
    return t("ScatterElements", x, index, new, axis=dim, reduction="add")


def _filled(t: Translator, out: Tensor, value: Any) -> Any:
    one = t.of(value, out.dtype)
    return t("Expand", one, t.sizes(out.shape)) if out.ndim else one


RULES["scalar_tensor"] = lambda t, out, value, *_: _filled(t, out, value)
RULES["full"] = RULES["full_like"] = lambda t, out, _, value, *__: _filled(t, out, value)
RULES["new_full"] = lambda t, out, _, __, value, *___: _filled(t, out, value)
for _name, _value in (("zeros", 0), ("ones", 1), ("empty", 0)):
    for _form in (_name, f"new_{_name}", f"{_name}_like"):
        RULES[_form] = lambda t, out, *_, value=_value: _filled(t, out, value)


@rule("arange")
def _(t: Translator, out: Tensor, *arguments: Any) -> Any:
    bounds = arguments[:-4]  # the rest are dtype, layout, device and pin_memory
    start, end, step = (*([0, *bounds] if len(bounds) == 1 else bounds), 1)[:3]
    dtype = torch.float32 if float in map(type, bounds) else torch.int64
    return t.of(t.builder.range(start, end, step, dtype), out.dtype)
