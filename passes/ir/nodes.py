"""Helpers that read one node: its operation, its arguments and its sizes.

A graph is captured for one sequence, so it has one symbolic size, the number of tokens. A *time
dimension* is one whose size grows with it.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

EXAMPLE_LENGTH = 13  # the number of tokens with which a graph is captured
aten = torch.ops.aten


class Size(NamedTuple):
    """The size of a dimension, as ``per_token * tokens + fixed``."""

    per_token: int
    fixed: int


TOKENS = Size(1, 0)


def op(node: object) -> str:
    """Return the name of a node's operation, without namespace or overload."""
    if not isinstance(node, Node):
        return ""
    if node.op != "call_function":
        return node.op
    function: Any = getattr(node.target, "overloadpacket", node.target)
    return function.__name__


def arguments(node: Node) -> dict[str, Any]:
    """Return an ATen node's arguments by name, with the defaults filled in."""
    schema = node.target._schema  # type: ignore[union-attr]
    named = {a.name: a.default_value for a in schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def source(node: Node, position: int = 0) -> Node:
    """Return a positional argument that is known to be a node."""
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def result_number(getitem: Node) -> int:
    """Return which of another node's results a ``getitem`` takes."""
    number = getitem.args[1]
    assert isinstance(number, int)
    return number


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_size(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.SymInt | int)


def is_selected(node: Node) -> bool:
    """Return whether a node's size depends on the tokens' values, as that of ``x[mask]`` does."""
    return has_free_unbacked_symbols(node.meta.get("val"))


def is_pointwise(node: Node) -> bool:
    untagged = (
        "_to_copy",
        "masked_fill",
        "where",
        "floor_divide",
        "multiply",
        "polar",
        "min",
        "max",
        "__and__",
        "__or__",
        "gelu",
        "rsub",
        "hardswish",
        "complex",
    )
    if op(node) in ("min", "max"):  # these also name reductions
        return len(node.args) == 2 and is_tensor(node.args[1])
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op(node) in untagged


def dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def measure(size: int | torch.SymInt) -> Size:
    return Size(0, size) if isinstance(size, int) else _measure(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _measure(expr: sympy.Expr) -> Size:
    here, further = (
        int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(length))))
        for length in (EXAMPLE_LENGTH, EXAMPLE_LENGTH + 1)
    )
    return Size(further - here, here - (further - here) * EXAMPLE_LENGTH)


def as_size(argument: Node | int) -> Size:
    return measure(argument.meta["val"] if isinstance(argument, Node) else argument)


def sizes(node: Node) -> list[Size]:
    return [measure(size) for size in node.meta["val"].shape]


def time_dims(node: Node) -> list[int]:
    """Return the dimensions whose size grows with the number of tokens."""
    if not is_tensor(node):
        return []
    return [dim for dim, size in enumerate(sizes(node)) if size.per_token]


def named_dims(node: Node, like: Node | None = None) -> list[int]:
    """Return the dimensions of its input, or of ``like``, that an operation names; or else all."""
    rank = len(sizes(like or source(node)))
    named = arguments(node)
    dims = named.get("dim", named.get("dims"))
    return [d % (rank or 1) for d in ([dims] if isinstance(dims, int) else dims or range(rank))]


def permutation(node: Node) -> list[int]:
    """Return the input's dimension for each of the result's, for any kind of transpose."""
    named = arguments(node)
    order = list(range(len(sizes(node))))
    a = named.get("dim0", 0)
    b = named.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return [dim % len(order) for dim in named.get("dims", order)]


class SiteForm(NamedTuple):
    """The keyword arguments of an ``attention`` node. A *site* is one attention in a graph."""

    score: str
    tables: Sequence[Node]
    scale: float = 1.0
    causal: bool = False
    window: int | None = None
    span: int | None = None
    selected: int | None = None  # the keys that its indexer takes, if it has one,
    run: int = 1  # in runs of so many tokens


def site_form(site: Node) -> SiteForm:
    return SiteForm(**dict[str, Any](site.kwargs))


def site_index(site: Node) -> list[Node]:
    """Return the queries, keys and weights of a site's indexer, or nothing if it has none."""
    return [source(site, i) for i in range(3, len(site.args))]
