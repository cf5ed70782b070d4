"""Rules for operations along a dimension."""

import functools
from typing import Any

import onnx_ir as ir
from torch import Tensor

from ..builder import Size
from .translator import RULES, Translator, rule


def _axes(t: Translator, x: Tensor, dims: Any) -> ir.Value:
    return t.sizes([dims] if isinstance(dims, int) else dims or range(x.ndim))


def _reduce(kind: str, t: Translator, out: Tensor, x: Tensor, dims: Any = None, *_: Any) -> Any:
    return t(kind, t.of(x, out.dtype), _axes(t, x, dims), keepdims=int(out.ndim == x.ndim))


REDUCTIONS = {"sum": "Sum", "mean": "Mean", "amax": "Max", "amin": "Min", "prod": "Prod"}
RULES |= {name: functools.partial(_reduce, f"Reduce{kind}") for name, kind in REDUCTIONS.items()}
RULES["cumsum"] = lambda t, out, x, dim, _: t("CumSum", t.of(x, out.dtype), t.of(dim))
RULES["softmax"] = lambda t, out, x, dim, _: t("Softmax", t.of(x, out.dtype), axis=dim)
RULES["_softmax"] = RULES["softmax"]


@rule("var")
def _(t: Translator, out: Tensor, x: Tensor, dims: Any, correction: Any = None, *_: Any) -> Any:
    if isinstance(dims, bool):  # the overload without dimensions
        return NotImplemented
    count = int(x.numel() // out.numel())
    axes = _axes(t, x, dims)
    centred = t("Sub", x, t("ReduceMean", x, axes))
    squares = t("ReduceSum", t("Mul", centred, centred), axes)
    freedom = count - (1 if correction is None else correction)
    return t.shaped(t("Div", squares, t.of(freedom, out.dtype)), out)


@rule("logsumexp")
def _(t: Translator, out: Tensor, x: Tensor, dims: Any, keepdim: bool) -> Any:
    axes = _axes(t, x, dims)
    top = t("ReduceMax", x, axes)  # ReduceLogSumExp does not subtract it on every provider
    return t.shaped(t("Add", top, t("Log", t("ReduceSum", t("Exp", t("Sub", x, top)), axes))), out)


def _top(
    t: Translator, x: Tensor | ir.Value, count: Size, dim: int, largest: bool
) -> list[ir.Value]:
    """Emit TopK, which unlike ArgMin runs on CUDA for integers too.

    On CUDA it may take ties in any order.
    """
    return t("TopK", x, t.sizes([count]), outputs=2, axis=dim, largest=int(largest))


def _block_size(x: Tensor, dim: int) -> int | None:
    """Return a length that cuts the rows of ``x`` into a few blocks, if that would save time."""
    if dim % x.ndim < x.ndim - 1 or not all(isinstance(size, int) for size in x.shape):
        return None
    if (length := x.shape[-1]) < 256 or not x.is_floating_point():  # CUDA may round integers
        return None
    return next((length // n for n in range(8, 3, -1) if length % n == 0), None)


def _best_by_blocks(t: Translator, x: Tensor, block: int, largest: bool) -> list[ir.Value]:
    """Find each row's extreme value and its index.

    A reduction is ten times as fast as TopK, so it finds the one block that TopK searches.
    """
    rows = x.numel() // x.shape[-1]
    blocks = x.shape[-1] // block
    reshape = t.builder.reshape
    top = functools.partial(_top, t, count=1, dim=-1, largest=largest)
    cut = reshape(t.of(x), [rows * blocks, block])
    bests = t("ReduceMax" if largest else "ReduceMin", cut, t.sizes([-1]))
    _, chosen = top(reshape(bests, [rows, blocks]))
    firsts = t.constant([[row * blocks] for row in range(rows)])
    values, within = top(reshape(t("Gather", cut, t("Add", firsts, chosen)), [rows, block]))
    return [values, t("Add", t("Mul", chosen, t.of(block)), within)]


def _extreme(largest: bool, t: Translator, out: Any, x: Tensor, dim: Any = None, *_: Any) -> Any:
    if not isinstance(dim, int):
        kind = "ReduceMax" if largest else "ReduceMin"
        return _reduce(kind, t, out, x) if dim is None else NotImplemented
    if (block := _block_size(x, dim)) is not None:
        values, indices = _best_by_blocks(t, x, block, largest)
    else:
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
