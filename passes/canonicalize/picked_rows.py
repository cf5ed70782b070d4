"""Rules for ``verify_rows`` where a mixture of experts selects or sorts the tokens of all rows.

    at = nonzero(mask)          a *pointer*: each entry says which row's token was selected
    y = f(x[at])                *picked*: each entry is computed from one row, whichever that is
    out[at] = y                 each entry goes back to its row

That keeps the rows apart on two conditions. A pointer may index only tensors that lay out their
rows as its mask did. And picked entries must be treated one by one.

Here ``time_dims`` gives the dimension of the rows, or of the picked entries. The passes
``route_selections`` and ``unsort_experts`` prove the rest, within one row: that two selections pair
up, and that sorted tokens are cut where their experts change.
"""

import math
import sys
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from ..analysis.absences import FINDS
from ..analysis.mixing import mixed_dims, mixes_time
from ..analysis.sketches import overwritten
from ..ir.graphs import refusal
from ..ir.nodes import (
    arguments,
    dtype,
    is_selected,
    named_dims,
    op,
    result_number,
    sizes,
    source,
    time_dims,
)
from .row_kinds import (
    COPIES,
    COUNTS,
    MIXES,
    RESHAPES,
    Kind,
    NoRuleError,
    Rows,
    name_of,
    per_row,
    takes_count,
    values_read,
)

# The order in which `nonzero` lists its entries, if the rows are the mask's outermost dimension.
ROW_BY_ROW = "all of one row's entries, then all of the next row's"


class Layout(NamedTuple):
    """How the rows share one dimension of a tensor."""

    per_row: int  # the entries that each row has
    run: int  # how many of them are adjacent


class Picked(NamedTuple):
    """What is known of a tensor whose entries were selected or sorted across the rows."""

    order: Hashable  # names the order of the entries; only tensors of one order may be combined
    points_into: Layout | None = None  # set if the tensor is a pointer
    column: int | None = None  # of several results or columns, the one that is the pointer


class Group(NamedTuple):
    """The order of one of the parts into which sorted entries were cut."""

    cut: Node  # the split
    number: int | None  # which part, or None for the list of all parts


def summed_for_cuts(gm: fx.GraphModule) -> dict[object, Node | None]:
    """Map the symbol of each number that ``tolist`` gives to the tensor whose sum it is.

    A model cuts its sorted tokens by such counts. The value is None unless the sum is over all
    rows.
    """
    found: dict[object, Node | None] = {}
    for node in gm.graph.nodes:
        if op(node) == "item" and isinstance(node.meta["val"], torch.SymInt):
            x = source(node)
            while op(x) in ("getitem", "unbind", "select", "to") and not time_dims(source(x)):
                x = source(x)
            is_total = op(x) == "sum" and set(time_dims(source(x))) <= set(named_dims(x))
            found[node.meta["val"].node.expr] = source(x) if is_total else None
    return found


class PickedRows:
    """Follows the picked tensors of one trace.

    ``known`` has the tensors that are laid out by row, and gains those that picked entries are
    written back to. ``summed`` is the result of ``summed_for_cuts``.
    """

    def __init__(self, known: dict[Node, Rows], summed: dict[object, Node | None]) -> None:
        self.known = known
        self.summed = summed
        self.picked: dict[Node, Picked] = {}

    def concerns(self, node: Node) -> bool:
        """Return whether a node is for ``follow``, and not for the plain rules."""
        reads_picked = any(x in self.picked for x in values_read(node))
        return reads_picked or is_selected(node) or self._sorts(node) or self._has_mask(node)

    def follow(self, node: Node) -> None:
        """Record what a node holds, or raise if it may mix rows."""
        name = name_of(node)
        first = node.all_input_nodes[0] if node.all_input_nodes else None
        if name == "split_with_sizes" and first in self.picked and is_selected(node):
            found: Picked | Rows = self._cut(node)
        elif takes_count(node):
            raise refusal(node, COUNTS)
        elif name in FINDS and len(node.args) == 1 and first in self.known:
            found = self._coordinates(source(node))
        elif self._sorts(node):
            column = 1 if name == "sort" else None  # `sort` gives values and indices
            found = Picked(order=node, points_into=self._layout(source(node)), column=column)
        elif name in ("index", "index_select") and first in self.known:
            found = Picked(self._addressed(node).order)
        elif name in ("index_put", "index_add") and first in self.known:
            found = self._put_back(node)
        elif name == "slice" and first in self.picked and _takes_all(node):
            found = self.picked[source(node)]
        elif first in self.picked and self.picked[first].points_into is not None:
            found = self._from_pointer(node, self.picked[first])
        else:
            found = self._entry_by_entry(node)
        if isinstance(found, Picked):
            self.picked[node] = found
        else:
            self.known[node] = found

    def _sorts(self, node: Node) -> bool:
        is_sort = op(node) in ("sort", "argsort") and source(node) in self.known
        return is_sort and len(sizes(source(node))) == 1

    def _has_mask(self, node: Node) -> bool:
        """Return whether it is ``x[mask] = values``, with more than one number for values."""
        if name_of(node) != "index_put" or not sizes(source(node, 2)):
            return False
        return any(x in self.known and dtype(x) == torch.bool for x in arguments(node)["indices"])

    def _layout(self, x: Node) -> Layout:
        kind, run = self.known[x]
        if kind is not Kind.OWN and (kind is not Kind.ALIKE or per_row(x) > 1):
            raise NoRuleError(x)
        return Layout(per_row(x), run)

    def _coordinates(self, mask: Node) -> Picked:
        """Return what ``nonzero(mask)`` holds."""
        layout = self._layout(mask)
        (dim,) = time_dims(mask)
        ahead = math.prod(size.fixed for size in sizes(mask)[:dim])
        order = ROW_BY_ROW if ahead == 1 and layout.run == layout.per_row else (ahead, layout)
        return Picked(order, layout, dim if len(sizes(mask)) > 1 else None)

    def _addressed(self, node: Node) -> Picked:
        """Return the pointer by which a node reads or writes along its first operand's rows."""
        named = arguments(node)
        indices = named.get("indices") or [*[None] * named_dims(node)[0], named["index"]]
        by_dim: list[Picked | None] = []
        for index in indices:
            if index in self.known and dtype(index) == torch.bool:
                order, layout, _ = self._coordinates(index)
                dims = range(len(sizes(index)))
                by_dim += [Picked(order, layout if d in time_dims(index) else None) for d in dims]
            elif index in self.known or (index is not None and dtype(index) == torch.bool):
                raise NoRuleError(node)
            else:
                by_dim.append(self.picked.get(index))
        x = source(node)
        count = per_row(x)
        (dim,) = time_dims(x)
        pointer = by_dim.pop(dim) if dim < len(by_dim) else None
        if pointer is None or pointer.points_into is None or pointer.column is not None:
            raise NoRuleError(node)
        kind, run = self.known[x]
        if kind is Kind.ALIKE:  # all rows hold the same, so any order of them will do
            run = pointer.points_into.run
        fits = pointer.points_into == Layout(count, run)
        others = {other for other in by_dim if other is not None}
        if not fits or kind not in (Kind.ALIKE, Kind.OWN) or others - {Picked(pointer.order)}:
            raise refusal(node, MIXES)
        return pointer

    def _put_back(self, node: Node) -> Rows:
        """Follow ``x[pointer] = values``, whose values must be in the pointer's order."""
        pointer = self._addressed(node)
        named = arguments(node)
        values = named.get("values") or named["source"]
        plain = Picked(pointer.order)
        if values in self.known or self.picked.get(values, plain) != plain:
            raise refusal(node, MIXES)
        assert pointer.points_into is not None
        return Rows(Kind.OWN, pointer.points_into.run)

    def _from_pointer(self, node: Node, pointer: Picked) -> Picked:
        """Follow a view of a pointer, one of its columns, or ``pointer // k``."""
        name = name_of(node)
        if pointer.column is not None:
            if name in ("t", "numpy_T", "transpose", "unbind") and not mixes_time(node):
                return pointer
            if name == "getitem" or (name == "select" and not mixes_time(node)):
                column = result_number(node) if name == "getitem" else arguments(node)["index"]
                if column >= 0:
                    is_pointer = column == pointer.column
                    return Picked(pointer.order, pointer.points_into if is_pointer else None)
            raise NoRuleError(node)
        if name in (*RESHAPES, "to", "contiguous", "clone", "squeeze", "unsqueeze", "getitem"):
            return pointer
        if name in ("select", "unbind", "t") and not mixes_time(node):
            return pointer
        assert pointer.points_into is not None
        count, run = pointer.points_into
        # With k choices for each token, `pointer // k` points from a choice to its token.
        rounds = name == "floor_divide" or (name == "div" and node.kwargs.get("rounding_mode"))
        if rounds and isinstance(by := node.args[1], int) and by > 0 and run % by == 0:
            return Picked(pointer.order, Layout(count // by, run // by))
        raise NoRuleError(node)

    def _cut(self, node: Node) -> Picked:
        """Follow the split of sorted entries into one part for each expert."""
        counts = arguments(node)["split_sizes"]
        marks = {
            self.summed.get(n.node.expr) if isinstance(n, torch.SymInt) else None for n in counts
        }
        is_counted = all(x in self.known and self.known[x].kind is Kind.OWN for x in marks)
        if not is_counted or self.picked[source(node)].points_into is not None:
            raise NoRuleError(node)
        return Picked(Group(node, None))

    def _entry_by_entry(self, node: Node) -> Picked:
        """Follow an operation on picked entries, which must treat each of them alone."""
        name = name_of(node)
        inputs = [self.picked[x] for x in values_read(node) if x in self.picked]
        if not inputs or any(x.points_into is not None for x in inputs):
            raise NoRuleError(node)
        order = inputs[0].order
        if isinstance(order, Group) and order.number is None:
            return Picked(Group(order.cut, result_number(node)))
        if isinstance(order, Group) and name in ("cat", "concat") and mixes_time(node):
            groups = range(len(order.cut.meta["val"]))
            if inputs == [Picked(Group(order.cut, number)) for number in groups]:
                return self.picked[source(order.cut)]
        if len(set(inputs)) > 1 or any(x in self.known for x in values_read(node)):
            raise refusal(node, MIXES)
        if name in RESHAPES:
            if _along_entries(node) != _along_entries(source(node)):
                raise NoRuleError(node)
        elif node.target is not overwritten and name not in (*COPIES, "masked_fill"):
            if mixed_dims(node) is None:
                raise NoRuleError(node)
            if mixes_time(node):
                raise refusal(node, MIXES)
        return inputs[0]


def _takes_all(node: Node) -> bool:
    """Return whether a slice is ``x[:]``."""
    named = arguments(node)
    return not named["start"] and named["step"] == 1 and named["end"] in (None, sys.maxsize)


def _along_entries(node: Node) -> list[tuple[str, int]]:
    """Return the size and the stride of the dimension that holds a tensor's picked entries."""
    shape = node.meta["val"].shape
    return [
        (str(shape[dim]), math.prod(size.fixed for size in sizes(node)[dim + 1 :]))
        for dim in time_dims(node)
    ]
