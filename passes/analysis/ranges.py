"""Bounds on the entries of a tensor, by interval arithmetic on the graph.

    arange(T) // 4 + 1, for up to 100 tokens    ->    Range(1, 25)

A range holds for every sequence up to a given length, whatever its tokens. An operation without a
rule gives ``ANY``, so a gap in the rules can only make a range too wide. ``bound_positions`` uses
ranges to show that an index stays inside its table.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from ..ir import facts, graphs
from ..ir.nodes import arguments, as_size, dtype, is_size, is_tensor, named_dims, op, sizes, source
from .positions import counts_positions


class Range(NamedTuple):
    """The least and the greatest value that an entry can have, both included."""

    low: float
    high: float


ANY = Range(-math.inf, math.inf)

# Each entry of the result is an entry of the first operand.
MOVING = frozenset({
    "reshape", "expand", "repeat", "repeat_interleave", "permute", "transpose", "t", "squeeze",
    "unsqueeze", "slice", "select", "narrow", "split", "split_with_sizes", "unbind", "flip", "roll",
    "index", "index_select", "gather", "embedding", "amax", "amin",
})  # fmt: skip
RANKINGS = ("topk", "sort", "max", "min")  # which return values and their indices
# These never fall, so they map the ends of a range to the ends of the result's.
RISING: dict[str, Callable[[float], float]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "relu": lambda x: max(x, 0),
    "sqrt": math.sqrt,
    "log": math.log,
    "log2": math.log2,
    "log1p": math.log1p,
}
BOUNDED = {"sin": Range(-1, 1), "cos": Range(-1, 1), "tanh": Range(-1, 1), "sigmoid": Range(0, 1)}


class Ranges:
    """The ranges of one graph's nodes, for sequences of up to ``length`` tokens."""

    def __init__(self, gm: fx.GraphModule, varying: set[Node], length: int) -> None:
        self.gm = gm
        self.varying = varying  # the nodes that depend on the tokens, or on their number
        self.length = length
        self._of_node = functools.cache(self._find)

    def of(self, x: Any) -> Range:
        """Return the range of a node or of a number."""
        return self._of_node(x) if isinstance(x, Node) else Range(x, x)

    def _find(self, node: Node) -> Range:
        if node.op == "placeholder":
            return Range(0, facts(self.gm).vocab_size - 1)
        if is_size(node):
            size = as_size(node)
            return _spanning([size.per_token + size.fixed, self._count(node)])
        if not is_tensor(node):
            return self.of(node.args[0]) if op(node) in MOVING else ANY
        if dtype(node) == torch.bool:
            return Range(0, 1)
        if node not in self.varying:
            value = graphs.compute(self.gm, node)
            is_real = value.numel() and not value.is_complex()
            return _spanning([value.min().item(), value.max().item()]) if is_real else ANY
        try:
            return _as_stored(self._by_rule(node), dtype(node))
        except (ValueError, OverflowError):  # such as the logarithm of what may be negative
            return ANY

    def _count(self, size: Node | int) -> int:
        """Return a size at the greatest length."""
        per_token, fixed = as_size(size)
        return per_token * self.length + fixed

    def _entries_along(self, node: Node) -> int:
        """Return how many entries of its operand a reduction or a ranking takes together."""
        shape = sizes(source(node))
        return math.prod(
            shape[d].per_token * self.length + shape[d].fixed for d in named_dims(node)
        )

    def _by_rule(self, node: Node) -> Range:
        name = op(node)
        if name == "getitem":
            whole = source(node)
            if op(whole) not in RANKINGS:
                return self.of(whole)
            is_index = node.args[1] == 1
            return Range(0, self._entries_along(whole) - 1) if is_index else self.of(source(whole))
        if name in MOVING:
            return self.of(node.args[0])
        if name in ("argmax", "argmin", "argsort"):
            return Range(0, self._entries_along(node) - 1)
        if name in BOUNDED:
            return BOUNDED[name]
        if name == "previous":  # which gives the first token zeros
            return _union([self.of(node.args[0]), Range(0, 0)])
        if not isinstance(node.target, torch._ops.OpOverload):
            return ANY
        named = arguments(node)
        if name == "arange":
            start = named.get("start", 0)
            if not counts_positions(node) and isinstance(start, Node):
                return ANY
            (size,) = sizes(node)
            last_index = size.per_token * self.length + size.fixed - 1
            return _spanning([start, start + last_index * named.get("step", 1)])
        if name in ("sum", "cumsum"):
            x = self.of(node.args[0])
            count = self._entries_along(node)  # a sum has from one term up to so many
            return _spanning([x.low, x.high, x.low * count, x.high * count])
        if name in ("cat", "stack"):
            return _union(map(self.of, named["tensors"]))
        if name == "full":
            return self.of(named["fill_value"])
        if name == "bucketize":
            return Range(0, sizes(named["boundaries"])[0].fixed)
        if name in ("where", "masked_fill"):
            return _union(self.of(named[key]) for key in ("self", "other", "value") if key in named)
        return self._arithmetic(node, named)

    def _arithmetic(self, node: Node, named: dict[str, Any]) -> Range:
        name = op(node)
        if "self" not in named or named.get("alpha", 1) != 1:
            return ANY
        x = self.of(named["self"])
        if name == "_to_copy":
            return x if dtype(node).is_floating_point else _rising(math.trunc, x)
        if name in RISING:
            return _rising(RISING[name], x)
        if name == "neg":
            return Range(-x.high, -x.low)
        if name == "abs":
            return Range(max(x.low, -x.high, 0), max(-x.low, x.high))
        if name in ("clamp", "clamp_min", "clamp_max"):
            if named.get("min") is not None:
                x = _corners(max, x, self.of(named["min"]))
            if named.get("max") is not None:
                x = _corners(min, x, self.of(named["max"]))
            return x
        if "other" not in named:
            return ANY
        y = self.of(named["other"])
        if name in ("div", "floor_divide", "remainder", "fmod"):
            rounding = "floor" if name == "floor_divide" else named.get("rounding_mode")
            return _division(name, x, y, rounding, whole=not dtype(node).is_floating_point)
        if name in ("bitwise_and", "__and__") and y.low >= 0:
            return Range(0, y.high)
        return _corners(CORNERS[name], x, y) if name in CORNERS else ANY


# The extremes of these lie at the ends of their operands' ranges. In `mul`, 0 * inf must be 0.
CORNERS: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda x, y: y - x,
    "mul": lambda x, y: x * y if x and y else 0,
    "max": max,
    "maximum": max,
    "min": min,
    "minimum": min,
}


def _spanning(values: Iterable[float]) -> Range:
    values = list(values)
    return ANY if any(map(math.isnan, values)) else Range(min(values), max(values))


def _union(ranges: Iterable[Range]) -> Range:
    return _spanning(itertools.chain.from_iterable(ranges))


def _corners(function: Callable[[float, float], float], x: Range, y: Range) -> Range:
    return _spanning(function(a, b) for a in x for b in y)


def _rising(function: Callable[[float], float], x: Range) -> Range:
    return Range(*(end if math.isinf(end) else function(end) for end in x))


def _division(name: str, x: Range, y: Range, rounding: str | None, whole: bool) -> Range:
    """Return the range of a quotient or a remainder. ``whole`` says that it is an integer."""
    if y.low <= 0:
        return ANY
    if name in ("remainder", "fmod"):
        most = y.high - 1 if whole else y.high
        if x.low >= 0:
            return Range(0, min(x.high, most))
        return Range(0 if name == "remainder" else -most, most)
    quotient = _corners(operator.truediv, x, y)
    return quotient if rounding is None else _rising(RISING[rounding], quotient)


def _as_stored(x: Range, kind: torch.dtype) -> Range:
    """Return the range after rounding to a floating type, or wrapping around in an integer one."""
    if kind.is_complex:
        return ANY
    if kind.is_floating_point:
        return Range(*torch.tensor(x, dtype=torch.float64).to(kind).tolist())
    whole = Range(torch.iinfo(kind).min, torch.iinfo(kind).max)
    return x if whole.low <= x.low and x.high <= whole.high else whole
