"""Helpers that read one node: its operation, its arguments and its sizes.

A graph is captured for one sequence, so it has one symbolic size: T, the number of tokens. A *time
dimension* is one whose size grows with T. A *site* is one attention operation in the graph, usually
one for each layer.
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


TOKENS = Size(1, 0)  # exactly T
UNIT = Size(0, 1)  # exactly 1
EMPTY = Size(0, 0)  # exactly 0

# Operations that work entry by entry, but lack torch's tag `pointwise` in some overload.
UNTAGGED_POINTWISE = frozenset({
    "_to_copy", "masked_fill", "where", "floor_divide", "multiply", "polar", "__and__", "__or__",
    "gelu", "rsub", "hardswish", "complex",
})  # fmt: skip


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
    """Return whether a node gives a Python integer, such as a dimension's size."""
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.SymInt | int)


def is_number(node: Node) -> bool:
    """Return whether a node gives a Python number: a size, or a float or bool made of one."""
    return is_size(node) or isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool | float)


def is_selected(node: Node) -> bool:
    """Return whether a node's size depends on the tokens' values, as that of ``x[mask]`` does."""
    return has_free_unbacked_symbols(node.meta.get("val"))


def is_pointwise(node: Node) -> bool:
    """Return whether each entry of the result is made from the operands' entries at its place."""
    if op(node) in ("min", "max"):  # these also name reductions
        return len(node.args) == 2 and is_tensor(node.args[1])
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op(node) in UNTAGGED_POINTWISE


def dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def measure(size: int | torch.SymInt) -> Size:
    """Return a size as a linear function of T.

    The line is fitted at two lengths. ``normalize`` refuses the shapes that leave it elsewhere.
    """
    return Size(0, size) if isinstance(size, int) else _measure(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _measure(expr: sympy.Expr) -> Size:
    here, further = (
        int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(length))))
        for length in (EXAMPLE_LENGTH, EXAMPLE_LENGTH + 1)
    )
    return Size(further - here, here - (further - here) * EXAMPLE_LENGTH)


def as_size(argument: Node | int) -> Size:
    """Return an integer argument, be it a number or a node, as a linear function of T."""
    return measure(argument.meta["val"] if isinstance(argument, Node) else argument)


def sizes(node: Node) -> list[Size]:
    """Return the shape of a node's result."""
    return [measure(size) for size in node.meta["val"].shape]


def time_dims(node: Node) -> list[int]:
    """Return the dimensions whose size grows with the number of tokens."""
    if not is_tensor(node):
        return []
    return [dim for dim, size in enumerate(sizes(node)) if size.per_token]


def named_dims(node: Node, like: Node | None = None) -> list[int]:
    """Return the dimensions that an operation's argument ``dim`` or ``dims`` names, or else all.

    Negative ones are counted from the end of the first operand's shape, or of the shape of
    ``like``.
    """
    rank = len(sizes(like or source(node)))
    named = arguments(node)
    dims = named.get("dim", named.get("dims"))
    if isinstance(dims, int):
        dims = [dims]
    return [dim % max(rank, 1) for dim in dims or range(rank)]  # a scalar takes dim=0 too


def permutation(node: Node) -> list[int]:
    """Return the input's dimension for each of the result's, for any kind of transpose."""
    named = arguments(node)
    order = list(range(len(sizes(node))))
    a = named.get("dim0", 0)
    b = named.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return [dim % len(order) for dim in named.get("dims", order)]


class SiteForm(NamedTuple):
    """The keyword arguments of an ``attention`` node."""

    score: str  # what is done to a raw score before the softmax, as in ops/formula.py
    tables: Sequence[Node]  # the tensors that `score` reads
    scale: float = 1.0  # multiplies q . k, which gives the raw score
    causal: bool = False
    window: int | None = None  # a query sees so many newest keys, its own included
    span: int | None = None  # in chunked attention, a query sees only its aligned chunk this long
    # In learned sparse attention an indexer rates the keys, and a query attends to the best.
    selected: int | None = None  # how many keys the indexer takes
    run: int = 1  # how many adjacent tokens it rates and takes as one


def site_form(site: Node) -> SiteForm:
    """Return the settings of an ``attention`` node."""
    return SiteForm(**dict[str, Any](site.kwargs))


def site_index(site: Node) -> list[Node]:
    """Return the queries, keys and weights of a site's indexer, or nothing if it has none."""
    return [source(site, i) for i in range(3, len(site.args))]
