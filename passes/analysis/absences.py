"""Deciding that two ways to say "no token goes to this expert" mean the same.

    hot = one_hot(chosen).permute(2, 1, 0)
    if hot.sum((1, 2))[e] > 0:
        rows = where(hot[e])

To skip the branch changes nothing if ``rows`` is empty whenever the test fails. So both statements,
"the sum is zero" and "``rows`` is empty", are followed back through the graph until they read "no
entry of ``chosen`` is e". Each step back is an equivalence.

An *absence* is such a statement about any tensor, and a *fact* is its earliest form. A *selection*
is a tensor whose size depends on a mask, such as ``nonzero(mask)`` or ``x[mask]``. A *sketch* is a
light trace of the model that is only read and never run (``frontend/sketch.py``). The graphs here
are sketches.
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
    entry: int | None = None  # instead: the tensor is a vector, whose entry of this number is zero
    value: int | None = None  # instead: no entry of the tensor is this number
    is_empty: bool = False  # instead: the tensor is a selection, and has no entries
    # The test showed only that the tensor is not positive. That means zero only for a count.
    if_counts: bool = False


class Fact(NamedTuple):
    """No entry in a part of ``root`` is ``value``; or, if that is None, all of them are zero."""

    root: Node
    picks: frozenset[tuple[int, int]]  # the part, as pairs of a dimension and an index into it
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
    """Return whether an absence holds for any tokens.

    That is shown for one kind: the indices from a top-k or an argmax over n scores never include a
    number of n or more.
    """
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
    """Step back over an operation that only moves entries, or return None for any other.

    The result is the operand, and the part of the operand that ``picks`` means.
    """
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
    """Return the picks in the operand of ``select(dim, index)``, which has one more dimension."""
    shifted = {(d + 1 if d >= dim else d): i for d, i in picks.items()}
    return shifted | {dim: index}


def _as_marks(node: Node, picks: Picks) -> tuple[Node, Picks] | None:
    """Step back over an operation whose result is all zero just if its operand is."""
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
    """Step back from ``one_hot(x)[..., e]`` or ``x == e``. Return ``x``, its picks and ``e``."""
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
