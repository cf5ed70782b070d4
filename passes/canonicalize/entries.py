"""Emitting the nodes that read a tensor at an offset along the tokens, with no slice or join.

    entry p of cat([a, x[:-1]]), for each token p    ->    where(arange(T) < 1, a, previous(x))

The offset is followed back through slices, joins, padding, and operations that treat each entry
alone. It ends at constants, and at tensors with an entry for each token. Of those it takes the
token's own entry, or an earlier one through ``previous``. ``carry_shifts`` and ``learned_keys`` use
this.

A method of ``Entries`` that is named after an ATen operation is the rule for that operation. A
*time dimension* is one whose size grows with T, the number of tokens.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node

from sh_compile.ops.shifts import previous
from ..analysis.mixing import mixed_dims, mixes_time
from ..ir import Emitter
from ..ir.nodes import (
    EMPTY,
    TOKENS,
    UNIT,
    Size,
    arguments,
    as_size,
    aten,
    dtype,
    is_pointwise,
    is_size,
    op,
    sizes,
    source,
    time_dims,
)

FURTHEST = 64  # the longest shift, in tokens; each of them costs a state tensor and a node


class UnreadableError(Exception):
    """The entries come from later tokens, from far back, or through an operation without a rule."""


class Reading(NamedTuple):
    """A request for entry ``p + shift`` along ``dim``, for each token's position p.

    Only the entries from ``first`` to ``last`` must be right. The caller takes the others from
    elsewhere.
    """

    dim: int
    shift: int
    first: int = 0
    last: float = math.inf

    def moved(self, by: int, size: Size) -> "Reading":
        """Return the same request for an operand of this size, in which entry i is ``i + by``."""
        last = self.last + by if size.per_token else min(self.last + by, size.fixed - 1)
        return Reading(self.dim, self.shift + by, max(self.first + by, 0), last)


class Entries:
    """Emits the nodes that compute a reading of a tensor."""

    def __init__(self, emit: Emitter, varying: set[Node], count: Size = TOKENS) -> None:
        """``varying`` has the nodes that depend on the tokens or on their number.

        Each result has ``count`` entries. If that is a fixed number, they must be constants.
        """
        self.emit = emit
        self.varying = varying
        self.count = count
        self.at = functools.cache(self._at)

    def anew(self, node: Node, reading: Reading) -> Node:
        """Read a node by the rule for its operation, even if it has an entry for each token."""
        rule = getattr(self, f"_{op(node)}", self._entry_by_entry)
        return rule(node, reading)

    def _at(self, node: Node, reading: Reading) -> Node:
        size = sizes(node)[reading.dim]
        if node not in self.varying:
            index = self.emit(aten.add.Tensor, self.emit.places(self.count), reading.shift)
            index = self.emit(aten.clamp.default, index, 0, size.fixed - 1)
            if reading.last >= size.fixed:
                raise UnreadableError
            return self.emit(aten.index_select.default, node, reading.dim, index)
        if size != TOKENS or op(node) == "roll":
            return self.anew(node, reading)
        if self.count != TOKENS or not -FURTHEST <= reading.shift <= 0:
            raise UnreadableError
        if not reading.shift:
            return node
        return self._previous(self.at(node, Reading(reading.dim, reading.shift + 1)), reading.dim)

    def _previous(self, x: Node, dim: int) -> Node:
        others = [size.fixed for d, size in enumerate(sizes(x)) if d != dim]
        flat = self.emit.time_first(x, [math.prod(others)])
        earlier = self.emit.shaped(flat.meta["val"], previous, flat)
        order = [*range(1, dim + 1), 0, *range(dim + 1, len(others) + 1)]
        return self.emit.permute(self.emit.reshape(earlier, [TOKENS, *others]), order)

    def _before(self, edge: int, reading: Reading, early: Node, late: Node) -> Node:
        """Take ``early`` for the entries before ``edge``, and ``late`` for the others."""
        is_early = self.emit(aten.lt.Scalar, self.emit.places(self.count), edge - reading.shift)
        ones = [1] * (len(sizes(late)) - 1 - reading.dim)
        is_early = self.emit.reshape(is_early, [self.count, *ones])
        return self.emit(aten.where.self, is_early, early, late)

    def _start(self, node: Node, dim: int) -> int:
        """Return the start of a slice, which must not move with the end of the sequence."""
        named = arguments(node)
        whole = sizes(source(node))[dim]
        start = as_size(named["start"] or 0)
        if start < Size(0, 0):  # it counts from the end
            start = Size(*map(operator.add, start, whole))
        if start.per_token or start.fixed < 0 or named["step"] != 1:
            raise UnreadableError
        return start.fixed

    def _is_along(self, node: Node, reading: Reading) -> bool:
        return arguments(node)["dim"] % len(sizes(node)) == reading.dim

    def _slice(self, node: Node, reading: Reading) -> Node:
        if not self._is_along(node, reading):
            return self._entry_by_entry(node, reading)
        x = source(node)
        return self.at(x, reading.moved(self._start(node, reading.dim), sizes(x)[reading.dim]))

    def _cat(self, node: Node, reading: Reading) -> Node:
        if not self._is_along(node, reading):
            return self._entry_by_entry(node, reading)
        found = None
        start = 0
        for x in (x for x in arguments(node)["tensors"] if EMPTY not in sizes(x)):
            size = sizes(x)[reading.dim]
            if (inner := reading.moved(-start, size)).first <= inner.last:
                own = self.emit.cast(self._within(x, inner), dtype(node))
                found = own if found is None else self._before(start, reading, found, own)
            if size.per_token:
                break
            start += size.fixed
        if found is None:
            raise UnreadableError
        return found

    def _within(self, x: Node, reading: Reading) -> Node:
        """Read a piece of a larger tensor. No token may reach past the piece's end.

        What lies there would be read only by the last tokens, and so depend on the length.
        """
        size = sizes(x)[reading.dim]
        if size.per_token and (size.per_token != 1 or reading.shift > size.fixed):
            raise UnreadableError
        return self.at(x, reading)

    def _padded(self, x: Node, reading: Reading, left: int, value: float) -> Node:
        """Read ``x`` as if it had ``left`` entries of ``value`` before its first."""
        if not (size := sizes(x)[reading.dim]).per_token:
            raise UnreadableError
        inside = self._within(x, reading.moved(-left, size))
        if left <= max(reading.first, reading.shift):
            return inside
        like = {"dtype": dtype(x), "device": x.meta["val"].device}
        return self._before(left, reading, self.emit(aten.full.default, [], value, **like), inside)

    def _pad(self, node: Node, reading: Reading) -> Node:
        named = arguments(node)
        # `pad` lists two amounts for each dimension, from the last dimension backwards.
        at = 2 * (len(sizes(node)) - 1 - reading.dim)
        amounts = list(named["pad"])
        if not any(amounts[at : at + 2]):
            return self._entry_by_entry(node, reading)
        is_plain = named.get("mode", "constant") == "constant" and isinstance(amounts[at], int)
        if not is_plain or any(amounts[:at] + amounts[at + 2 :]):
            raise UnreadableError
        return self._padded(source(node), reading, amounts[at], named["value"] or 0)

    _constant_pad_nd = _pad

    def _roll(self, node: Node, reading: Reading) -> Node:
        """Read a roll, but only where what comes round from the end is not used."""
        _, shifts, dims = arguments(node).values()
        if not mixes_time(node):
            return self._entry_by_entry(node, reading)
        if len(dims) != 1 or not isinstance(shifts[0], int) or not 0 < shifts[0] <= reading.first:
            raise UnreadableError
        return self.at(source(node), reading.moved(-shifts[0], TOKENS))

    def _slice_scatter(self, node: Node, reading: Reading) -> Node:
        if not self._is_along(node, reading):
            return self._entry_by_entry(node, reading)
        start = self._start(node, reading.dim)
        part = source(node, 1)
        size = sizes(part)[reading.dim]
        found = self._within(part, reading.moved(-start, size))
        if not size.per_token:
            first_kept = reading.first if start else max(reading.first, size.fixed)
            rest = reading._replace(first=first_kept)
            found = self._before(start + size.fixed, reading, found, self.at(source(node), rest))
        if start <= reading.first:
            return found
        early = self.at(source(node), reading._replace(last=start - 1))
        return self._before(start, reading, early, found)

    def _conv1d(self, node: Node, reading: Reading) -> Node:
        """Read a convolution of [1, channels, T] as a weighted sum of shifted copies."""
        x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
        is_one_sample = reading.dim == 2 and sizes(x)[0] == UNIT
        if not is_one_sample or list(stride) != [1] or isinstance(padding, str):
            raise UnreadableError
        offsets = range(0, sizes(weight)[2].fixed * dilation[0], dilation[0])
        taps = [self._padded(x, reading.moved(n, TOKENS), padding[0], 0) for n in offsets]
        emit = self.emit
        outputs, inputs, width = (size.fixed for size in sizes(weight))
        stacked = emit(aten.stack.default, [emit.permute(tap, [2, 0, 1]) for tap in taps], 3)
        stacked = emit.reshape(stacked, [self.count, groups, 1, inputs * width])
        weight = emit.reshape(weight, [groups, outputs // groups, inputs * width])
        if inputs == 1:  # many tiny matmuls would be slow
            y = emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, stacked, weight), [3])
        else:
            # Tokens, groups, a unit dimension, and each group's inputs or outputs.
            y = emit(aten.einsum.default, "tgui,goi->tguo", [stacked, weight])
        y = emit.reshape(y, [self.count, 1, outputs])
        return emit.permute(y if bias is None else emit(aten.add.Tensor, y, bias), [1, 2, 0])

    def _reshape(self, node: Node, reading: Reading) -> Node:
        x = source(node)
        shape = sizes(node)
        # The dimension must survive whole: with its size, and as many elements ahead of it.
        ahead = math.prod(size.fixed for size in shape[: reading.dim])
        for dim, size in enumerate(sizes(x)):
            if size == shape[reading.dim] and math.prod(s.fixed for s in sizes(x)[:dim]) == ahead:
                shape[reading.dim] = self.count
                return self.emit.reshape(self.at(x, reading._replace(dim=dim)), shape)
        raise UnreadableError

    def _expand(self, node: Node, reading: Reading) -> Node:
        x = source(node)
        shape = sizes(node)
        dim = reading.dim - len(shape) + len(sizes(x))
        if dim >= 0 and sizes(x)[dim] == shape[reading.dim]:
            x = self.at(x, reading._replace(dim=dim))
        shape[reading.dim] = self.count
        return self.emit(aten.expand.default, x, list(map(self.emit.size, shape)))

    def _full(self, node: Node, reading: Reading) -> Node:
        shape = [self.count if d == reading.dim else s for d, s in enumerate(sizes(node))]
        size = list(map(self.emit.size, shape))
        return self.emit(aten.full.default, size, *node.args[1:], **node.kwargs)

    def _getitem(self, node: Node, reading: Reading) -> Node:
        parts = self._entry_by_entry(source(node), reading, node)
        return self.emit(operator.getitem, parts, node.args[1])

    def _entry_by_entry(self, node: Node, reading: Reading, result: Node | None = None) -> Node:
        """Read an operation that moves nothing along time, from readings of its operands.

        If it has several results, ``result`` is the one that is wanted.
        """
        shape = sizes(result or node)
        if node.op != "call_function" or mixed_dims(node) is None or mixes_time(node):
            raise UnreadableError
        if not shape[reading.dim].per_token and not is_pointwise(node):
            raise UnreadableError

        def operand(x: Node) -> Any:
            if is_size(x) or len(dims := time_dims(x)) > 1:
                raise UnreadableError
            if not shape[reading.dim].per_token:
                # The dimension is fixed, so the operand has it where broadcasting aligns it.
                dim = reading.dim - len(shape) + len(sizes(x))
                dims = [dim] if dim >= 0 and sizes(x)[dim] == shape[reading.dim] else []
            return self.at(x, reading._replace(dim=dims[0])) if dims else x

        args, kwargs = fx.map_arg((node.args, node.kwargs), operand)
        return self.emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
