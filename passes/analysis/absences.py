"""What it means, in a sketch, that a tensor is all zero or that a selection is empty.

A model asks ``hot.sum((1, 2))[e] > 0`` and then selects by ``where(hot[e])``. Both are followed
back to the same fact, "no entry of ``chosen`` is e", which shows that the selection is empty
whenever the test fails. Each step back is an equivalence.
"""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.fx import Node

from ..ir.nodes import (
    arguments,
    dtype,
    is_tensor,
    named_dims,
    op,
    permutation,
    result_number,
    source,
)

Subject = TypeVar("Subject")
Picks = dict[int, int]  # the part of a tensor that is meant: an index for some of its dimensions

COPIES = ("clone", "contiguous", "detach", "alias")
CASTS = ("to", "_to_copy", "type_as")
RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze")
FINDS = ("nonzero", "nonzero_numpy", "where")


class Absence(NamedTuple, Generic[Subject]):
    """A statement about a tensor, or about its node. By default, that all its entries are zero."""

    of: Subject
    entry: int | None = None  # it is a vector, and only this entry is zero
    value: int | None = None  # no entry is this number
    is_empty: bool = False  # it is a selection, and has no entries
    if_counts: bool = False  # it is only known not to be positive, which says less of other numbers


class Fact(NamedTuple):
    """No entry in a part of ``root`` is ``value``; or, if that is None, all of them are zero."""

    root: Node
    picks: frozenset[tuple[int, int]]
    value: int | None


def fact_of(absence: Absence[Node]) -> Fact | None:
    """Return the earliest equivalent statement, or None if nothing follows from it."""
    node: Node | None = absence.of
    if absence.is_empty:
        node = mask_of(absence.of)
    if node is None or (absence.if_counts and not _counts(node)):
        return None
    picks = {} if absence.entry is None else {0: absence.entry}
    value = absence.value
    while True:
        step = _rearranged(node, picks)
        if step is None and value is None:
            step = _as_marks(node, picks)
        if step is not None:
            node, picks = step
        elif value is None and (compared := _compared(node, picks)) is not None:
            node, picks, value = compared
        else:
            return Fact(node, frozenset(picks.items()), value)


def mask_of(selection: Node) -> Node | None:
    """Return the mask, if a node is ``nonzero(mask)``, a part of that, or ``x[mask]``."""
    if op(selection) == "getitem":
        selection = source(selection)
    if op(selection) in FINDS and len(selection.args) == 1:
        return source(selection)
    if op(selection) == "index":
        indices = [x for x in arguments(selection)["indices"] if x is not None]
        return indices[0] if len(indices) == 1 and dtype(indices[0]) == torch.bool else None
    return None


def always_holds(absence: Absence[Node]) -> bool:
    """Return whether it says that a ranking does not choose a place past its end."""
    if (fact := fact_of(absence)) is None or fact.value is None:
        return False
    x = fact.root
    while op(x) in ("slice", *RESHAPES):
        x = source(x)
    if op(x) == "getitem" and op(source(x)) in ("topk", "sort", "max") and result_number(x) == 1:
        x = source(x)
    elif op(x) not in ("argmax", "argsort"):
        return False
    places = math.prod(_shape(source(x))[dim] for dim in named_dims(x))
    return isinstance(places, int) and places <= fact.value


def _shape(node: Node) -> torch.Size:
    return node.meta["val"].shape


def _rearranged(node: Node, picks: Picks) -> tuple[Node, Picks] | None:
    """Step back over an operation that only moves entries."""
    name = op(node)
    if name in COPIES or (name in CASTS and dtype(node) == dtype(source(node))):
        return source(node), picks
    if name in ("permute", "transpose", "t"):
        order = permutation(node)
        return source(node), {order[dim]: index for dim, index in picks.items()}
    if name == "select" and isinstance(index := arguments(node)["index"], int) and index >= 0:
        return source(node), _with_pick(picks, named_dims(node)[0], index)
    if name == "getitem" and op(whole := source(node)) == "unbind":
        return source(whole), _with_pick(picks, named_dims(whole)[0], result_number(node))
    if name in RESHAPES and dtype(node) == dtype(source(node)):
        inner = {_extent(source(node), dim): dim for dim in range(len(_shape(source(node))))}
        if all(_extent(node, dim) in inner for dim in picks):
            return source(node), {inner[_extent(node, d)]: index for d, index in picks.items()}
    return None


def _extent(node: Node, dim: int) -> tuple[str, str]:
    """Return a dimension's size and stride, which stay the same where a reshape leaves it alone."""
    shape = _shape(node)
    return str(shape[dim]), str(math.prod(shape[dim + 1 :]))


def _with_pick(picks: Picks, dim: int, index: int) -> Picks:
    return {d + (d >= dim): i for d, i in picks.items()} | {dim: index}


def _as_marks(node: Node, picks: Picks) -> tuple[Node, Picks] | None:
    """Step back over an operation whose result is zero just where its operand is."""
    name = op(node)
    if not node.args or not is_tensor(node.args[0]):
        return None
    x = source(node)
    if name in CASTS and (dtype(node) == torch.bool or dtype(x) == torch.bool):
        return x, picks
    against = node.args[1] if len(node.args) == 2 and type(node.args[1]) is int else None
    if name in ("ne", "not_equal") and against == 0:
        return x, picks
    if (name, against) in (("gt", 0), ("greater", 0), ("ge", 1)) and _counts(x):
        return x, picks
    if name in ("any", "count_nonzero") or (name == "sum" and _counts(node)):
        if arguments(node).get("keepdim"):
            return x, {dim: i for dim, i in picks.items() if dim not in named_dims(node)}
        kept = [dim for dim in range(len(_shape(x))) if dim not in named_dims(node)]
        return x, {kept[dim]: index for dim, index in picks.items()}
    return None


def _counts(node: Node) -> bool:
    """Return whether a node's entries are whole numbers that are never negative."""
    if dtype(node) == torch.bool or op(node) in ("one_hot", "count_nonzero"):
        return True
    if dtype(node) not in (torch.int64, torch.int32, torch.float32, torch.float64):
        return False
    if op(node) in ("sum", *CASTS):
        return _counts(source(node))
    step = _rearranged(node, {})
    return step is not None and _counts(step[0])


def _compared(node: Node, picks: Picks) -> tuple[Node, Picks, int] | None:
    """Step back from the marks of one number to the tensor in which they were looked for."""
    last = len(_shape(node)) - 1
    rest = {dim: index for dim, index in picks.items() if dim != last}
    if op(node) == "one_hot" and last in picks:
        return source(node), rest, picks[last]
    if op(node) != "eq":
        return None
    x = source(node)
    other = node.args[1]
    if type(other) is int:
        return x, picks, other
    is_arange = isinstance(other, Node) and op(other) == "arange" and len(other.args) == 1
    if is_arange and last in picks and len(_shape(x)) == last + 1 and str(_shape(x)[last]) == "1":
        return x, rest, picks[last]
    return None
