"""Give work on selected tokens, as in a hand-written loop over experts, a size that is known.

    rows = nonzero(mask)
    y = act(linear(x[rows], W))          ->     y = act(expert_linear(x, W, where(mask, 0, NOBODY)))
    out = index_add(out, rows, y)               out = where(mask, out + y, out)

Afterwards every *candidate* goes through the expert's code, be it selected or not. A candidate is
an entry along the mask's *time dimension*, the one that grows with the number of tokens.
``expert_linear`` skips the rows whose expert is ``NOBODY``, and their results are never written.

That gives the same result only if the expert treats each entry alone, and each result goes back to
its own place. Anything else is refused.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.errors import UnsupportedModelError
from sh_compile.ops.experts import EXPERT_LINEAR, NOBODY
from ..analysis.equality import Spellings
from ..analysis.mixing import mixed_dims, mixes_time
from ..ir import Emitter, before, graphs
from ..ir.graphs import refusal
from ..ir.nodes import (
    UNIT,
    Size,
    arguments,
    aten,
    dtype,
    is_selected,
    is_size,
    is_tensor,
    named_dims,
    op,
    result_number,
    sizes,
    source,
    time_dims,
)

TWICE = "it may select a token more than once for one expert"
UNKNOWN = (
    "a size depends on the tokens, and sh_compile cannot show that each selected token is computed "
    "alone and put back in its own place"
)
FINDS = ("nonzero", "nonzero_numpy", "where")
VIEWS = ("reshape", "squeeze", "unsqueeze", "permute", "transpose", "t")


class Selection(NamedTuple):
    """The tokens that a mask selects, with an entry for every candidate."""

    chosen: Node  # [candidates], bool
    coordinates: list[Node]  # in each dimension of the mask, for each candidate
    own: Node  # the coordinate along time, which is arange(candidates)
    is_single: bool  # whether no candidate can be selected twice; else its last entry counts

    @property
    def size(self) -> Size:
        return sizes(self.chosen)[0]


def route_selections(gm: fx.GraphModule) -> fx.GraphModule:
    if not any(map(is_selected, gm.graph.nodes)):
        return gm
    router = _Router(gm)
    for node in list(gm.graph.nodes):
        if is_selected(node) or any(map(is_selected, node.all_input_nodes)):
            with before(gm, node) as router.emit:
                router.rewrite(node)
    graphs.finish(gm)
    for selection in router.selections.values():
        # Reads and writes by `own` have been rewritten. Any other use would see every candidate.
        users = list(selection.own.users)
        if users:
            raise refusal(users[0], "it computes with the numbers of the tokens that it selects")
    return gm


class _Router:
    """Rewrites the nodes whose sizes depend on a mask, one at a time in the graph's order."""

    emit: Emitter

    def __init__(self, gm: fx.GraphModule) -> None:
        self.varying = graphs.descendants(gm, [graphs.placeholder(gm, "tokens")], sizes=True)
        self.spellings = Spellings()
        # Masks that are sure to be equal get one number from `spellings`, which is the key here.
        self.selections = dict[int, Selection]()
        self.owns = dict[int, Node]()
        # For each node whose size depends on a mask:
        self.dense: dict[Node, Node] = {}  # its replacement, with an entry for every candidate
        self.selection: dict[Node, Selection] = {}  # the selection that it has entries for

    def rewrite(self, node: Node) -> None:
        if node.op == "output" or is_size(node) or op(node) == "item":
            raise _unknown(node)
        masks = [x for x in self._indices(node) if x is not None and dtype(x) == torch.bool]
        if op(node) in FINDS and len(node.args) == 1:
            masks = [source(node)]
        found = {s.own: s for s in map(self.selection.get, node.all_input_nodes) if s}
        found |= {s.own: s for s in map(self._select, masks)}
        if len(found) != 1:
            raise _unknown(node)
        (selection,) = found.values()
        if not is_selected(node):
            node.replace_all_uses_with(self._write(node, selection))
            return
        if op(node) in FINDS and masks:
            new = self._coordinates(node, selection)
        elif any(x is selection.own for x in self._columns(node, selection)):
            new = self._read(node, selection)
        else:
            new = self._entry_by_entry(node, selection)
        self.dense[node] = new
        self.selection[node] = selection

    def _select(self, mask: Node) -> Selection:
        if (number := self.spellings.of(mask)) in self.selections:
            return self.selections[number]
        if len(time_dims(mask)) != 1 or mask in self.dense:
            raise _unknown(mask)
        emit = self.emit
        (time,) = time_dims(mask)
        shape = sizes(mask)
        others = [d for d, size in enumerate(shape) if d != time and size != UNIT]
        if len(others) > 1:
            raise refusal(mask, TWICE)
        flat = emit.cast(mask, torch.bool)
        flat = emit.permute(flat, [time, *(d for d in range(len(shape)) if d != time)])
        flat = emit.reshape(flat, [shape[time], shape[others[0]] if others else 1])
        # flat is [candidates, slots], where a slot is one of a token's top-k choices.
        marked_slots = emit(aten.mul.Tensor, flat, emit.places(sizes(flat)[1]))
        slot = emit(aten.amax.default, marked_slots, [1])
        zero = emit(aten.mul.Tensor, slot, 0)
        is_single = not others or _is_one_at_most(mask)
        chosen = emit(aten.any.dim, flat, 1)
        # Masks that list the same tokens in the same order share `own`, so their entries pair up.
        order = number
        if is_single and all(time < d for d in others):
            order = self.spellings.of(_before_any(mask))
        if order not in self.owns:
            self.owns[order] = emit.places(shape[time])
        own = self.owns[order]
        coordinates = [
            own if d == time else slot if d in others else zero for d in range(len(shape))
        ]
        self.selections[number] = Selection(chosen, coordinates, own, is_single)
        return self.selections[number]

    def _coordinates(self, node: Node, selection: Selection) -> Node:
        stacked = self.emit(aten.stack.default, selection.coordinates, 1)
        return stacked if op(node) == "nonzero" else self.emit(aten.unbind.int, stacked, 1)

    def _indices(self, node: Node) -> Sequence[Node | None]:
        """Return a node's index for each dimension that it reads or writes, if it has any."""
        if op(node) in ("index_select", "index_add"):
            named = arguments(node)
            return [*[None] * (named["dim"] % len(sizes(source(node)))), named["index"]]
        return arguments(node)["indices"] if op(node) in ("index", "index_put") else []

    def _columns(self, node: Node, selection: Selection) -> list[Node | None]:
        """Return a node's indices, with a mask written as coordinates."""
        columns: list[Node | None] = []
        for x in self._indices(node):
            if x is not None and dtype(x) == torch.bool:
                columns += self._select(x).coordinates
            else:
                columns.append(x and _unstacked(self.dense.get(x, x)))
        return columns

    def _indexed(self, node: Node, selection: Selection) -> tuple[int, list[Node]]:
        """Return the first indexed dimension, and the indices from there on."""
        columns = self._columns(node, selection)
        given = [x for x in columns if x is not None]
        first = columns.index(given[0])
        shape = sizes(source(node))
        is_plain = columns[first : first + len(given)] == given and source(node) not in self.dense
        is_plain &= all(len(sizes(x)) == 1 for x in self._indices(node) if x in self.dense)
        is_plain &= all(sizes(x) == [selection.size] for x in given)
        along = [d for d, x in enumerate(columns) if x is selection.own]
        if not is_plain or along != time_dims(source(node)) or shape[along[0]] != selection.size:
            raise _unknown(node)
        return first, given

    def _read(self, node: Node, selection: Selection) -> Node:
        """Rewrite ``x[own, slot]`` as each token's ``x[slot]``."""
        emit = self.emit
        x = source(node)
        first, given = self._indexed(node, selection)
        for dim, index in reversed(list(enumerate(given, first))):
            if index is not selection.own:
                if sizes(x)[dim] != UNIT:
                    shape = [UNIT if d == dim else size for d, size in enumerate(sizes(x))]
                    index = emit(aten.expand.default, _along(emit, index, x), _args(emit, shape))
                    x = emit(aten.gather.default, x, dim, index)
                x = emit(aten.select.int, x, dim, 0)
        return x

    def _write(self, node: Node, selection: Selection) -> Node:
        """Rewrite ``x[own, slot] = values``, or ``+=``, as a ``where`` over all of ``x``."""
        if op(node) not in ("index_put", "index_add"):
            raise _unknown(node)
        emit = self.emit
        x = source(node)
        named = arguments(node)
        first, given = self._indexed(node, selection)
        if not selection.is_single and (named.get("accumulate", True) or len(given) > 1):
            raise refusal(node, TWICE)
        values = named.get("values") or named["source"]
        values = self.dense.get(values, values)
        hit = _along(emit, selection.chosen, x)
        for dim, index in enumerate(given, first):
            if index is not selection.own and sizes(x)[dim] != UNIT:
                slots = emit.reshape(emit.places(sizes(x)[dim]), _only(x, dim))
                is_slot = emit(aten.eq.Tensor, _along(emit, index, x), slots)
                hit = emit(aten.logical_and.default, hit, is_slot)
        # The values have one dimension for all the indexed ones. They are laid out like `x`.
        indexed = range(first, first + len(given))
        shape = [UNIT if d in indexed and not s.per_token else s for d, s in enumerate(sizes(x))]
        compact = [*shape[:first], selection.size, *shape[indexed.stop :]]
        values = emit.reshape(emit(aten.expand.default, values, _args(emit, compact)), shape)
        if named.get("accumulate", True):
            values = emit(aten.add.Tensor, x, values, alpha=named.get("alpha", 1))
        return emit(aten.where.self, hit, emit.cast(values, dtype(x)), x)

    def _entry_by_entry(self, node: Node, selection: Selection) -> Node:
        """Do an operation on all candidates. It must treat each of them alone."""
        emit = self.emit
        name = op(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self.dense.get(n, n))
        if name in ("reshape", "expand"):
            per = selection.size.per_token  # `sizes` counts the selected entries as tokens
            shape = [Size(size.per_token * per, size.fixed) for size in sizes(node)]
            return emit(node.target, args[0], _args(emit, shape))  # type: ignore[arg-type]
        # A table would be read for the other tokens too, perhaps past its end.
        reads_table = name in ("embedding", "index", "index_select", "gather")
        is_known = mixed_dims(node) is not None and not mixes_time(node)
        whole = (x for x in node.all_input_nodes if x not in self.dense)
        if not is_known or (reads_table and source(node) not in self.dense):
            raise _unknown(node)
        # An operand with an entry for every token would pair up with other entries than before.
        if any(is_size(x) or time_dims(x) for x in whole):
            raise _unknown(node)
        if name in ("linear", "matmul", "mm") and args[1] not in self.varying:
            if source(node, 1) not in self.dense and len(sizes(source(node, 1))) == 2:
                return self._matmul(name, selection, *args)
        return emit(node.target, *args, **kwargs)  # type: ignore[arg-type]

    def _matmul(
        self, name: str, selection: Selection, x: Any, weight: Any, bias: Any = None
    ) -> Node:
        """Multiply with a weight, and skip the candidates that are not selected where possible."""
        emit = self.emit
        *rest, width = sizes(x)
        weight = emit(aten.t.default, weight) if name == "linear" else weight
        if [size for size in rest if size != UNIT] == [selection.size]:
            nobody = emit.cast(emit(aten.logical_not.default, selection.chosen), torch.int64)
            rows = emit.reshape(x, [selection.size, width])
            only = emit(aten.unsqueeze.default, weight, 0)
            y = emit(EXPERT_LINEAR, rows, only, emit(aten.mul.Tensor, nobody, NOBODY))
            y = emit.reshape(y, [*rest, sizes(weight)[1]])
        else:
            y = emit(aten.matmul.default, x, weight)
        return y if bias is None else emit(aten.add.Tensor, y, bias)


def _unknown(node: Node) -> UnsupportedModelError:
    return refusal(node, UNKNOWN)


def _args(emit: Emitter, shape: Sequence[Size]) -> list[Node | int]:
    return list(map(emit.size, shape))


def _only(x: Node, dim: int) -> list[Size]:
    """Return the shape of ``x`` with 1 for every dimension but ``dim``."""
    return [size if d == dim else UNIT for d, size in enumerate(sizes(x))]


def _along(emit: Emitter, vector: Node, x: Node) -> Node:
    """Reshape a vector to broadcast along the time dimension of ``x``."""
    return emit.reshape(vector, _only(x, time_dims(x)[0]))


def _unstacked(node: Node) -> Node:
    """Return the column itself, if a node is one of several that were stacked."""
    x = node
    column = 0
    if op(x) == "getitem" and op(source(x)) == "unbind":
        x, column = source(source(x)), result_number(x)
    elif op(x) == "select":
        x, column = source(x), arguments(x)["index"]
    while op(x) in VIEWS:
        x = source(x)
    if op(x) != "stack" or len(sizes(node)) != 1:
        return node
    columns = arguments(x)["tensors"]
    return columns[column] if sizes(columns[column]) == sizes(node) else node


def _before_any(mask: Node) -> Node:
    """Return ``x`` for ``x.any(-1)`` or ``x.sum(-1) > 0``, if it marks a token once at most.

    Both masks then select the same tokens in the same order. Any other mask is returned as it is.
    """
    reduced = mask
    if op(mask) in ("gt", "ne") and mask.args[1] == 0:
        reduced = source(mask)
    if op(reduced) not in ("any", "sum") or dtype(x := source(reduced)) != torch.bool:
        return mask
    after_time = min(named_dims(reduced)) > max(time_dims(x))
    return x if after_time and _is_one_at_most(x) else mask


def _is_one_at_most(mask: Node) -> bool:
    """Return whether a mask is shown to mark at most one of each token's choices.

    It does if it is ``topk(...).indices == e``, or ``one_hot`` of those at one ``e``, because the
    indices of a top-k are distinct.
    """
    x = mask
    is_tested = False  # whether the `eq` or the `one_hot` has been met, on the way back
    is_picked = False  # whether a `select` has been met, which takes one expert of a `one_hot`
    while op(x) in (*VIEWS, "select", "slice", "eq", "one_hot", "_to_copy"):
        if (
            op(x) == "eq"
            and is_tensor(x.args[1])
            and math.prod(source(x, 1).meta["val"].shape) != 1
        ):
            return False
        if op(x) in ("eq", "one_hot") and (is_tested or (op(x) == "one_hot" and not is_picked)):
            return False
        is_tested |= op(x) in ("eq", "one_hot")
        is_picked |= op(x) == "select"
        x = source(x)
    ranks = op(x) == "argsort" or (op(x) == "getitem" and op(source(x)) in ("topk", "sort"))
    is_index = ranks and (op(x) == "argsort" or result_number(x) == 1)
    return is_tested and is_index and sum(s.fixed > 1 for s in sizes(x)) <= 1
