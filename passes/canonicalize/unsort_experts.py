"""Leave the tokens in their order, where a mixture of experts sorts them and cuts them into groups.

    order = argsort(experts)
    a, b = split(x[order // k], counts.tolist())          rows = repeat_interleave(x, k)
    y = cat([f(a), g(b)])                           ->    y[experts == 0] = f(rows[experts == 0])
    out = index_add(out, order // k, y)                   y[experts == 1] = g(rows[experts == 1])
                                                          out = out + sum(y as [T, k, ...], 1)

Each of the T tokens has chosen k experts. The rewrite gives the same result on two conditions: the
counts are those of the expert numbers that were sorted, and sorted tensors are treated entry by
entry until they are put back. Anything else is refused. The next pass, ``route_selections``,
rewrites the masks on the right.
"""

from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.errors import UnsupportedModelError
from ..analysis.mixing import mixed_dims, mixes_time
from ..ir import Emitter, before, graphs
from ..ir.nodes import (
    TOKENS,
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


class Index(NamedTuple):
    """The order of a sort, divided by a number: ``order // divisor``."""

    order: Node
    divisor: int = 1


class Sorted(NamedTuple):
    """A tensor in sorted order, which stands for ``plain[order]``."""

    order: Node
    plain: Node


class Group(NamedTuple):
    """The sorted entries of one expert."""

    order: Node
    expert: int
    among: int  # the number of experts


def unsort_experts(gm: fx.GraphModule) -> fx.GraphModule:
    # `counts.tolist()` leaves `item` nodes, so a graph without any has no such cut.
    if not any(op(node) == "item" for node in gm.graph.nodes):
        return gm
    unsorter = _Unsorter()
    for node in list(gm.graph.nodes):
        with before(gm, node) as unsorter.emit:
            unsorter.rewrite(node)
    return graphs.finish(gm)


class _Unsorter:
    """Rewrites a graph node by node, and notes which nodes are indices, sorted or groups."""

    emit: Emitter

    def __init__(self) -> None:
        self.indices: dict[Node, Index] = {}
        self.sorted: dict[Node, Sorted] = {}
        self.groups: dict[Node, Group] = {}

    def rewrite(self, node: Node) -> None:
        name = op(node)
        inputs = node.all_input_nodes
        groups = [self.groups[x] for x in inputs if x in self.groups]
        if name == "cat" and len(set(groups)) > 1:
            self.sorted[node] = self._join(node, groups[0])
        elif len(set(groups)) == 1 and is_selected(node):
            self.groups[node] = groups[0]
        elif any(x in self.indices for x in inputs):
            self._index(node)
        elif name == "split_with_sizes" and any(op(x) == "item" for x in inputs):
            self._cut(node)
        elif any(x in self.sorted for x in inputs):
            self.sorted[node] = self._entry_by_entry(node)
        elif _keys(node) is not None:
            self.indices[node] = Index(node)

    def _index(self, node: Node) -> None:
        """Follow a use of the sort's order: a division, a read ``x[order // k]``, or a write."""
        name = op(node)
        x = source(node)
        if x in self.indices and (divisor := _divisor(node)):
            order, earlier = self.indices[x]
            self.indices[node] = Index(order, earlier * divisor)
            return
        if (index := _first_index(node)) not in self.indices or x in self.indices:
            raise _unknown(node)
        order, divisor = self.indices[index]
        count, *rest = sizes(x)
        if x in self.sorted or is_selected(x) or _times(count, divisor) != sizes(order)[0]:
            raise _unknown(node)
        if name in ("index", "index_select"):
            rows = self.emit.reshape(x, [count, 1, *rest])
            rows = self.emit(aten.expand.default, rows, [-1, divisor, *[-1] * len(rest)])
            self.sorted[node] = Sorted(order, self.emit.reshape(rows, [*sizes(order), *rest]))
        else:
            node.replace_all_uses_with(self._put_back(node, order, divisor))

    def _put_back(self, node: Node, order: Node, divisor: int) -> Node:
        """Rewrite ``x[order // divisor] = values``, or ``+=``, for sorted values."""
        emit = self.emit
        x = source(node)
        named = arguments(node)
        values = self.sorted.get(named.get("values") or named["source"])
        count, *rest = sizes(x)
        adds = named.get("accumulate", True)
        if values is None or values.order is not order or sizes(values.plain)[1:] != rest:
            raise _unknown(node)
        if divisor == 1:
            y = values.plain
        elif adds:
            y = emit(aten.sum.dim_IntList, emit.reshape(values.plain, [count, divisor, *rest]), [1])
        else:  # which of a token's entries is written last depends on the order
            raise _unknown(node)
        y = emit.cast(y, dtype(x))
        return emit(aten.add.Tensor, x, y, alpha=named.get("alpha", 1)) if adds else y

    def _cut(self, node: Node) -> None:
        """Replace each part of a split by ``plain[experts == number]``."""
        x = self.sorted.get(source(node))
        counts = arguments(node)["split_sizes"]
        if x is None or named_dims(node) != [0]:
            raise _unknown(node)
        if not all(_is_count(n, _keys(x.order), expert) for expert, n in enumerate(counts)):
            raise graphs.refusal(node, "it cuts sorted tokens, but not where their experts change")
        for part in list(node.users):
            group = Group(x.order, result_number(part), len(counts))
            new = self.emit.shaped(part.meta["val"], aten.index.Tensor, x.plain, [self._is(group)])
            part.replace_all_uses_with(new)
            self.groups[new] = group

    def _join(self, node: Node, first: Group) -> Sorted:
        """Rewrite the ``cat`` of all experts' results as writes under their masks."""
        parts = arguments(node)["tensors"]
        every = [first._replace(expert=expert) for expert in range(first.among)]
        is_whole = list(map(self.groups.get, parts)) == every and named_dims(node, node) == [0]
        if not is_whole or any(sizes(x)[0] != TOKENS or dtype(x) != dtype(node) for x in parts):
            raise _unknown(node)
        shape = [self.emit.size(size) for size in (*sizes(first.order), *sizes(node)[1:])]
        like = {"dtype": dtype(node), "device": node.meta["val"].device}
        y = self.emit(aten.full.default, shape, 0, **like)
        for group, part in zip(every, parts, strict=True):
            y = self.emit.shaped(y.meta["val"], aten.index_put.default, y, [self._is(group)], part)
        return Sorted(first.order, y)

    def _is(self, group: Group) -> Node:
        """Add the mask of a group's entries, in the unsorted order."""
        return self.emit(aten.eq.Scalar, _keys(group.order), group.expert)

    def _entry_by_entry(self, node: Node) -> Sorted:
        """Do an operation on the unsorted tensors. It must treat each entry alone."""
        order, *others = {self.sorted[x].order for x in node.all_input_nodes if x in self.sorted}
        unsorted = [x for x in node.all_input_nodes if x not in self.sorted]
        if others or node.op == "output" or any(is_size(x) or time_dims(x) for x in unsorted):
            raise _unknown(node)
        if mixed_dims(node) is None or mixes_time(node):
            raise _unknown(node)
        given = node.args, node.kwargs
        args, kwargs = fx.map_arg(given, lambda x: self.sorted[x].plain if x in self.sorted else x)
        plain = self.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
        if is_tensor(plain) and time_dims(plain) != [0]:
            raise _unknown(node)
        return Sorted(order, plain)


def _unknown(node: Node) -> UnsupportedModelError:
    return graphs.refusal(node, "it sorts or cuts the tokens, other than to group them by expert")


def _times(size: Size, factor: int) -> Size:
    return Size(size.per_token * factor, size.fixed * factor)


def _keys(node: Node) -> Node | None:
    """If a node is the ascending order of a vector that grows with T, return that vector."""
    is_order = op(node) == "getitem" and op(source(node)) == "sort" and result_number(node) == 1
    if not is_order and op(node) != "argsort":
        return None
    sort = source(node) if is_order else node
    is_vector = len(sizes(node)) == 1 and time_dims(node) and not is_selected(node)
    return source(sort) if is_vector and not arguments(sort)["descending"] else None


def _divisor(node: Node) -> int | None:
    """Return k if a node is ``x // k``."""
    rounds = op(node) == "floor_divide" or (op(node) == "div" and node.kwargs.get("rounding_mode"))
    return by if rounds and isinstance(by := node.args[1], int) and by > 0 else None


def _first_index(node: Node) -> Node | None:
    """Return the index by which a node reads or writes its first dimension, and no other."""
    if op(node) in ("index_select", "index_add") and named_dims(node) == [0]:
        return arguments(node)["index"]
    if op(node) in ("index", "index_put") and len(indices := arguments(node)["indices"]) == 1:
        return indices[0]
    return None


def _is_count(number: Node | int, keys: Node | None, expert: int) -> bool:
    """Return whether a number is ``sum(one_hot(keys), 0).tolist()[expert]``."""
    if not isinstance(number, Node) or op(number) != "item" or op(x := source(number)) != "getitem":
        return False
    if op(source(x)) != "unbind" or result_number(x) != expert:
        return False
    total = source(source(x))
    if op(total) != "sum" or dtype(total) != torch.int64 or len(sizes(total)) != 1:
        return False
    marks = source(total)
    if sorted(named_dims(total)) != list(range(len(sizes(marks)) - 1)):
        return False
    while op(marks) == "_to_copy":  # of zeros and ones
        marks = source(marks)
    return _unshaped(_marked(marks)) is _unshaped(keys)


def _marked(marks: Node) -> Node | None:
    """Return the numbers of which ``marks`` is the one-hot encoding, if it is one."""
    if op(marks) == "one_hot":
        return source(marks)
    if op(marks) != "scatter":
        return None
    named = arguments(marks)
    last = [len(sizes(marks)) - 1]
    zeros = named["self"]
    index = named["index"]
    marks_ones = named.get("value") == 1 and not named.get("reduce") and named_dims(marks) == last
    # A number that came twice would be marked once, but a token's top choices are distinct.
    is_top = op(index) == "getitem" and op(source(index)) == "topk" and result_number(index) == 1
    is_distinct = is_top and named_dims(source(index)) == last
    starts_from_zeros = op(zeros) == "full" and zeros.args[1] == 0
    return index if marks_ones and is_distinct and starts_from_zeros else None


def _unshaped(x: Node | None) -> Node | None:
    while x is not None and op(x) == "reshape":
        x = source(x)
    return x
