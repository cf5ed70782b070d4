"""The static verifier for batches: a row's logits must not depend on the other rows.

It reads a trace in which the number of rows is the symbolic size, so ``time_dims`` there gives the
dimension of the rows. The rules are those by which ``verify_locality`` judges time.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..analysis.growing import growing_size, run_after_reshape
from ..analysis.mixing import mixed_dims, mixes_time
from ..ir import graphs
from ..ir.graphs import refusal
from ..ir.nodes import (
    Size,
    arguments,
    dtype,
    is_pointwise,
    is_selected,
    is_tensor,
    named_dims,
    op,
    source,
    time_dims,
)

MIXES = "a row's logits depend on the other rows of its batch"
COUNTS = "a row's logits depend on the number of rows in its batch, or on its place among them"

RESHAPES = ("view", "reshape", "_unsafe_view", "flatten", "unflatten", "view_as", "reshape_as")
COPIES = ("to", "type_as", "contiguous", "detach", "alias", "dropout", "copy", "fill", "zero")
BROADCASTS = ("expand", "expand_as", "repeat", "broadcast_to")
LIKE_ANOTHER = ("view_as", "reshape_as", "expand_as", "type_as")  # whose values they do not read
FILLS = ("ones", "zeros", "empty", "full")
PICKS = ("select", "slice", "index", "index_select")
INDEXING = ("index", "index_select", "index_put", "index_add", "gather", "scatter", "scatter_add")


class Kind(Enum):
    ALIKE = auto()  # in all rows, as a mask is
    NUMBERS = auto()  # of the rows, good only for each to pick itself
    OFFSETS = auto()  # whole numbers made from those, as to index a batch that is flattened
    OWN = auto()


class Rows(NamedTuple):
    kind: Kind
    run: int = 1


class NoRuleError(Exception):
    pass


def overwritten(x: Tensor, part: Tensor) -> Tensor:
    """In a trace: ``x``, after ``part`` was written to the memory that they share."""
    return x


def verify_rows(gm: fx.GraphModule) -> str | None:
    """Refuse what depends on a batch. Returns the operation for which no rule tells, if any."""
    if not time_dims(source(gm.graph.output_node())):  # it answers for one row, and has no batches
        return None
    known = {graphs.placeholder(gm, "tokens"): Rows(Kind.OWN)}
    doubt = None
    for node in graphs.ancestors(gm.graph.output_node().all_input_nodes):
        try:
            if node.op == "call_function" and (rows := _follow(node, known)) is not None:
                known[node] = rows
        except NoRuleError:
            doubt = doubt or f"{node.target} in {graphs.module_path(node)} has no rule"
            if is_selected(node) or growing_size(node) != Size(1, 0):
                break  # the rows cannot be followed further
            known[node] = Rows(Kind.OWN)
    return doubt


def _follow(node: Node, known: dict[Node, Rows]) -> Rows | None:
    """What a node holds along the rows; None if it has no such dimension."""
    if is_selected(node):
        raise NoRuleError
    name = op(node).removesuffix("_")
    read = [source(node)] if name in LIKE_ANOTHER else node.all_input_nodes
    inputs = {x: known[x] for x in read if x in known}
    kinds = {rows.kind for rows in inputs.values()}
    is_fill = name.removeprefix("new_").removesuffix("_like") in FILLS
    if _takes_count(node) and not (name == "arange" and growing_size(node)):
        raise refusal(node, COUNTS)
    if is_fill or (kinds <= {Kind.ALIKE} and name in (*BROADCASTS, *RESHAPES, *PICKS)):
        return Rows(Kind.ALIKE) if time_dims(node) else None
    if not inputs:
        return Rows(Kind.NUMBERS) if name == "arange" and time_dims(node) else None
    if kinds & {Kind.NUMBERS, Kind.OFFSETS}:
        return _with_numbers(node, name, inputs)

    runs = {rows.run for rows in inputs.values() if rows.kind is Kind.OWN}
    if (size := growing_size(node)) is None or len(runs) > 1:
        raise refusal(node, MIXES)
    run: int | None = min(runs, default=1)
    if name in RESHAPES:
        run = run and run_after_reshape(node, run, size) if source(node) in inputs else run
    elif name == "repeat_interleave" and named_dims(node) == time_dims(source(node)):
        run = run and run * size.per_token // _per_row(source(node))
    elif _acts_along_rows(node, name):
        raise refusal(node, MIXES)
    if run is None:
        raise refusal(node, MIXES)
    return Rows(Kind.OWN, run) if runs else Rows(Kind.ALIKE)


def _per_row(node: Node) -> int:
    size = growing_size(node)
    assert size is not None
    return size.per_token


def _takes_count(node: Node) -> bool:
    """Whether the number of rows is among its arguments, other than as a size."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    named = arguments(node)
    sizes = ["size", "sizes", "shape", "repeats", "output_size"]
    if op(node) == "slice" and time_dims(node) == time_dims(source(node)):  # x[:B]
        sizes.append("end")
    values = tree_leaves([x for name, x in named.items() if name not in sizes])
    return any(isinstance(x, torch.SymInt | torch.SymFloat) and _varies(x) for x in values)


def _varies(x: torch.SymInt | torch.SymFloat) -> bool:
    return bool(x.node.expr.free_symbols)


def _with_numbers(node: Node, name: str, inputs: dict[Node, Rows]) -> Rows:
    kinds = {x: rows.kind for x, rows in inputs.items()}
    if name == "index" and source(node) in inputs and growing_size(node):
        pickers = dict(enumerate(arguments(node)["indices"]))
        own = pickers.pop(time_dims(source(node))[0], None)
        others = {kinds[x] for x in (source(node), *pickers.values()) if x in kinds}
        if kinds.get(own) is Kind.NUMBERS and others <= {Kind.ALIKE, Kind.OWN}:
            return Rows(Kind.OWN if Kind.OWN in others else Kind.ALIKE)
    if name in INDEXING and kinds.get(source(node)) in (Kind.ALIKE, Kind.OWN):
        raise NoRuleError
    if name not in INDEXING and is_tensor(node) and dtype(node) in (torch.int32, torch.int64):
        moved = name in ("unsqueeze", "slice", "expand", *COPIES, *RESHAPES) and growing_size(node)
        return Rows(Kind.NUMBERS if moved and {*kinds.values()} == {Kind.NUMBERS} else Kind.OFFSETS)
    raise refusal(node, COUNTS)


def _acts_along_rows(node: Node, name: str) -> bool:
    if (
        node.target is overwritten
        or name in (*COPIES, *BROADCASTS, "masked_fill")
        or is_pointwise(node)
    ):
        return False
    if name == "slice":  # harmless if it takes all of them
        before, after = (x.meta["val"].shape[time_dims(node)[0]] for x in (source(node), node))
        return str(before) != str(after)
    if name == "recurrence":
        return time_dims(source(node)) != [0]
    if name in ("scaled_dot_product_attention", "tril", "triu"):  # on the last two dimensions
        ends = (x for x in node.all_input_nodes if time_dims(x))
        return any(time_dims(x)[0] >= x.meta["val"].ndim - 2 for x in ends)
    if mixed_dims(node) is None:
        raise NoRuleError
    return mixes_time(node)
