"""One element of a tensor in the graph, as a formula of its index.

    mask = arange(T) <= arange(T)[:, None]
    Elements(...).at(mask, (QUERY, KEY))    ->    le(key, query)

The index is followed back through views and pointwise operations to ``arange`` and constants. That
replays what the model does and tries no position, so the formula holds at every length.
``ops/formula.py`` describes the formulas.

Each method ``_NAME_at`` is the rule for the ATen operation NAME. It takes the node, its arguments
by name, and the index into its result. An operation without a rule gets the model refused.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.layout import dtype_name
from sh_compile.ops.formula import (
    KEY,
    LENGTH,
    NARROW,
    QUERY,
    Apply,
    Formula,
    Number,
    Variable,
    walk,
)
from ..ir import graphs, nodes
from ..ir.graphs import refusal
from ..ir.nodes import EMPTY, arguments, dtype, is_tensor, op, permutation, sizes, source
from .algebra import affine, as_tensor, call, is_known, known
from .indices import Index, before_reshape, broadcast, clamped

Leaf = Callable[[Node, Index], Formula | None]

ANYWHERE = Variable("anywhere")  # an index that is summed over
SYNONYMS = {
    "__and__": "bitwise_and", "__or__": "bitwise_or", "multiply": "mul", "true_divide": "div",
    "min": "minimum", "max": "maximum", "clamp_min": "maximum", "clamp_max": "minimum",
}  # fmt: skip


class Elements:
    """Reads elements of one graph, through ``at(node, index)``.

    ``from_tokens`` has the nodes that depend on the tokens' values, and ``varying`` also those that
    depend on their number. ``leaf`` may answer for a node before the rules here do.
    """

    def __init__(self, gm: fx.GraphModule, from_tokens: set[Node], varying: set[Node], leaf: Leaf):
        self.gm = gm
        self.from_tokens = from_tokens
        self.varying = varying
        self.leaf = leaf
        self.tables: list[Tensor] = []  # the constants that formulas read as table(number, ...)
        self.embedded: list[tuple[Formula, int]] = []  # each index into an embedding, and its rows
        self.at = functools.cache(self._at)

    def _at(self, node: Node, index: Index) -> Formula:
        if node not in self.varying:
            return self._lookup(graphs.compute(self.gm, node), index)
        if (found := self.leaf(node, index)) is not None:
            return found
        if nodes.is_pointwise(node):
            return _narrowed(self._pointwise(node, index), node)
        if rule := getattr(self, f"_{op(node)}_at", None):
            found = rule(node, arguments(node), index)
            # These two make new numbers, which a narrow dtype rounds. The others only move them.
            return _narrowed(found, node) if op(node) in ("arange", "cumsum") else found
        if _is_on_scores(node):
            raise refusal(node, "this operation on attention scores cannot be replayed")
        if node in self.from_tokens:
            raise refusal(node, "an attention mask or bias depends on the tokens themselves")
        raise refusal(node, "an attention mask or bias cannot be replayed position by position")

    def _lookup(self, value: Tensor, index: Index) -> Formula:
        """Return an element of a constant: a number, or a read of a new table."""
        if all(map(is_known, index)):
            return known(value[tuple(map(as_tensor, index))])
        value = value[tuple(i if isinstance(i, int) else slice(None) for i in index)]
        self.tables.append(value)
        return call("table", len(self.tables) - 1, *(i for i in index if not isinstance(i, int)))

    def _operand(self, arg: Any, index: Index) -> Formula:
        """Return the element of an argument: a broadcast tensor, a size or a number."""
        if is_tensor(arg):
            return self.at(arg, broadcast(index, arg))
        if isinstance(arg, Node):
            value = arg.meta["val"]
            return value if isinstance(value, Number) else _from_sympy(arg, value.node.expr)
        return arg

    def _pointwise(self, node: Node, index: Index) -> Formula:
        name = SYNONYMS.get(op(node), op(node))
        named = arguments(node)
        if name == "_to_copy":
            return _cast(self._operand(node.args[0], index), source(node), node)
        alpha = named.pop("alpha", 1)
        rounding = named.pop("rounding_mode", None)
        args = [self._operand(arg, index) for arg in named.values()]
        if name in ("add", "sub", "rsub", "mul", "div"):  # or `x * 1.0` would lose its promotion
            pairs = zip(args, named.values(), strict=True)
            args = [_cast(arg, x, node) if is_tensor(x) else arg for arg, x in pairs]
        if name == "masked_fill":
            x, mask, value = args
            return call("where", mask, value, x)
        if name == "clamp":
            x, low, high = args
            x = x if low is None else call("maximum", x, low)
            return x if high is None else call("minimum", x, high)
        if name == "rsub":
            name = "sub"
            args = args[::-1]
        if name in ("add", "sub"):
            args[1] = call("mul", args[1], alpha)
        if rounding == "floor":
            name = "floor_divide"
        elif rounding:
            return _cast(call("trunc", call("div", *args)), node, node, force=True)
        if name in ("logical_and", "logical_or"):
            name = name.replace("logical", "bitwise")
            args = [call("bool", a) for a in args]
        if not hasattr(torch, name) or any(a is None or isinstance(a, str) for a in args):
            raise refusal(node, "this operation on attention scores cannot be replayed")
        return call(name, *args)

    def _full_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        return _cast(self._operand(named["fill_value"], index), node, node, force=True)

    def _scalar_tensor_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        return self._operand(named["s"], index)

    def _arange_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        start = self._operand(named.get("start", 0), index)
        step = self._operand(named.get("step", 1), index)
        value = call("add", call("mul", index[0], step), start)
        return call("float", value) if dtype(node).is_floating_point else value

    def _expand_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        return self._operand(named["self"], index)

    def _repeat_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        x = source(node)
        inner = list(broadcast(index, x))
        repeats = named["repeats"][-len(inner) :]
        for dim, (size, times) in enumerate(zip(sizes(x), repeats, strict=True)):
            if times != 1 and size.per_token:
                raise refusal(node, "an attention mask is repeated along time")
            if times != 1:
                inner[dim] = call("remainder", inner[dim], size.fixed)
        return self.at(x, tuple(inner))

    def _reshape_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        x = source(node)
        if (inner := before_reshape(index, sizes(node), sizes(x))) is None:
            raise refusal(node, "attention scores are reshaped across a time dimension")
        return self.at(x, inner)

    _unsqueeze_at = _squeeze_at = _reshape_at

    def _permute_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        order = permutation(node)
        return self.at(source(node), tuple(index[order.index(dim)] for dim in range(len(index))))

    _transpose_at = _t_at = _permute_at

    def _offset(self, x: Node, dim: int, offset: Any) -> Formula:
        """Return an index into a dimension of ``x``, counted from the end if it is negative."""
        example = offset.meta["val"].node.hint if isinstance(offset, Node) else offset
        size = x.meta["val"].shape[dim]
        size = size if isinstance(size, int) else _from_sympy(x, size.node.expr)
        return call("add", self._operand(offset, ()), size if example < 0 else 0)

    def _slice_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        x = source(node)
        dim = named["dim"]
        inner = list(index)
        start = self._offset(x, dim, named["start"] or 0)
        inner[dim] = call("add", call("mul", index[dim], named["step"]), start)
        return self.at(x, broadcast(tuple(inner), x))

    def _select_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        x = source(node)
        dim = named["dim"] % (len(index) + 1)
        return self.at(x, (*index[:dim], self._offset(x, dim, named["index"]), *index[dim:]))

    def _slice_scatter_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        x = source(node)
        part = source(node, 1)
        dim = named["dim"]
        if named["step"] != 1:
            raise refusal(node, "an attention mask or bias is written at every so many places")
        inner = list(index)
        inner[dim] = call("sub", index[dim], self._offset(x, dim, named["start"] or 0))
        size = part.meta["val"].shape[dim]
        count = size if isinstance(size, int) else _from_sympy(part, size.node.expr)
        is_written = call("ge", inner[dim], 0) if named["start"] else True
        if named["end"] is not None and nodes.as_size(named["end"]).fixed < sys.maxsize:
            is_written = call("bitwise_and", is_written, call("lt", inner[dim], count))
        if isinstance(count, int):
            inner[dim] = clamped(inner[dim], count)
        written = self.at(part, broadcast(tuple(inner), part))
        return call("where", is_written, _cast(written, part, node), self.at(x, index))

    def _cat_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        dim = named["dim"]
        pieces = [x for x in named["tensors"] if EMPTY not in sizes(x)]
        starts = [0, *itertools.accumulate(sizes(x)[dim].fixed for x in pieces[:-1])]
        if any(sizes(x)[dim].per_token for x in pieces[:-1]):
            raise refusal(node, "an attention mask or bias is extended past the last token")
        found: Formula | None = None
        for x, start in zip(pieces, starts, strict=True):
            inner = list(index)
            size = sizes(x)[dim]
            inner[dim] = call("add", index[dim], -start)
            if not size.per_token:
                inner[dim] = clamped(inner[dim], size.fixed)
            own = _cast(self.at(x, tuple(inner)), x, node)
            is_earlier = call("lt", index[dim], start)
            found = own if found is None else call("where", is_earlier, found, own)
        assert found is not None
        return found

    def _pad_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        lefts = named["pad"][::2]
        rights = named["pad"][1::2]
        inner = list(index)
        is_plain = named.get("mode", "constant") == "constant" and not any(rights)
        if not is_plain or not all(isinstance(n, int) for n in lefts):
            raise refusal(node, "an attention mask or bias is padded, but not at its start")
        outside: Formula = False
        for dim, left in enumerate(lefts, 1):
            inner[-dim] = call("add", index[-dim], -left)
            outside = call("bitwise_or", outside, left > 0 and call("lt", index[-dim], left))
        value = _cast(named["value"] or 0, node, node, force=True)
        return call("where", outside, value, self.at(source(node), tuple(inner)))

    _constant_pad_nd_at = _pad_at

    def _tril_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        above = call("sub", index[-1], index[-2])
        diagonal = self._operand(named["diagonal"], index)
        kept = call("le" if op(node) == "tril" else "ge", above, diagonal)
        return call("where", kept, self.at(source(node), index), _cast(0, node, node, force=True))

    _triu_at = _tril_at

    def _cumsum_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        """Replay a running sum of equal terms, such as ``ones.cumsum(-1)``."""
        inner = list(index)
        inner[named["dim"]] = ANYWHERE
        term = self.at(source(node), tuple(inner))
        if ANYWHERE in walk(term):
            raise refusal(node, "an attention mask or bias sums something that varies")
        return call("mul", call("add", index[named["dim"]], 1), _cast(term, source(node), node))

    def _sum_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        """Replay a sum that is provably zero, such as a count of the padding."""
        dims = named.get("dim") or []
        rank = len(sizes(source(node)))
        if len(dims) == 1:
            dim = dims[0] % rank
            term = self.at(source(node), (*index[:dim], ANYWHERE, *index[dim + named["keepdim"] :]))
            if isinstance(term, Apply) and term.op == "eq":
                gap = affine(call("sub", *term.args)) or {}
                # As in `position + 1 == 0`, where the position is never negative.
                is_never_equal = set(gap) == {ANYWHERE, None} and min(gap.values()) > 0
                term = not is_never_equal
            if term == 0:
                return 0
        raise refusal(node, "an attention mask or bias depends on a sum over positions")

    def _index_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        """Replay ``x[pickers]``, where each picker is a tensor of indices or None for ``:``."""
        x = source(node)
        pickers = [*named["indices"], *[None] * (len(sizes(x)) - len(named["indices"]))]
        picked = [dim for dim, picker in enumerate(pickers) if picker is not None]
        # The pickers broadcast to `rank` dimensions. Those stand in the pickers' place in the
        # result if the pickers are adjacent, and otherwise first.
        rank = len(index) - (len(pickers) - len(picked))
        start = picked[0] if picked[-1] - picked[0] + 1 == len(picked) else 0
        shared = index[start : start + rank]
        rest = iter(index[:start] + index[start + rank :])
        inner = (next(rest) if p is None else self._operand(p, shared) for p in pickers)
        return self.at(x, tuple(inner))

    def _embedding_at(self, node: Node, named: dict[str, Any], index: Index) -> Formula:
        row = self.at(named["indices"], index[:-1])
        self.embedded.append((row, sizes(named["weight"])[0].fixed))
        return self.at(named["weight"], (row, index[-1]))


def _is_on_scores(node: Node) -> bool:
    """Return whether a node works on the matmul of queries and keys, and not only on a mask."""

    def square_inputs(x: Node) -> list[Node]:
        if op(x) == "getitem":
            return x.all_input_nodes
        return [n for n in x.all_input_nodes if len(nodes.time_dims(n)) == 2]

    behind = graphs.reachable(square_inputs(node), square_inputs)
    return any(op(x) in ("matmul", "bmm", "mm", "einsum") for x in behind)


def _kind(node: Node) -> str:
    kind = dtype(node)
    return "bool" if kind == torch.bool else "float" if kind.is_floating_point else "int"


def _cast(value: Formula, old: Node, new: Node, force: bool = False) -> Formula:
    """Return ``value`` converted from the dtype of the node ``old`` to that of ``new``.

    ``force`` is for a plain number, whose kind need not be that of ``old``.
    """
    value = call(_kind(new), value) if force or _kind(old) != _kind(new) else value
    return value if dtype(old) == dtype(new) else _narrowed(value, new)


def _narrowed(value: Formula, node: Node) -> Formula:
    """Round or wrap a value that comes from positions, as the node's narrow dtype does.

    bfloat16 cannot tell position 256 from 257, which no short test would show. A value that holds
    the score is left alone, because scores are computed in 32 bits or more.
    """
    if (name := dtype_name(dtype(node))) not in NARROW:
        return value
    variables = {x for x in walk(value) if isinstance(x, Variable)}
    if not variables or not variables <= {QUERY, KEY}:
        return value
    terms = affine(value)
    if name == "int32" and terms and all(abs(terms.get(x, 0)) <= 1 for x in (QUERY, KEY)):
        return value  # a position or a distance fits, and the prover can read it bare
    return value if isinstance(value, Apply) and value.op == name else Apply(name, (value,))


def _from_sympy(node: Node, expr: sympy.Expr) -> Formula:
    """Return a symbolic size as a formula of the sequence's length."""
    if expr.is_number:
        return int(expr) if expr.is_integer else float(expr)
    if expr.is_Symbol:
        return LENGTH
    names = {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum"}
    if (name := names.get(type(expr).__name__)) is None:
        raise refusal(node, f"attention scores depend on the length of the sequence, as {expr}")
    terms = [_from_sympy(node, term) for term in expr.args]
    return functools.reduce(functools.partial(call, name), terms)
