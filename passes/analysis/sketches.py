"""Whether two traces of one model compute the same, given that some selections are empty.

    rows = nonzero(chosen == 3)
    out.index_add_(0, rows, expert(x[rows]))     changes nothing if no entry of chosen is 3

A *sketch* is a light trace of the model that is only read and never run (``frontend/sketch.py``).
Unlike an export, it keeps the model's writes in place. A *selection* is a tensor whose size depends
on a mask, as ``rows`` above. An *absence* states that a tensor is zero or a selection is empty
(``absences.py``).

The method is value numbering. Each value gets a number from its operation and its operands'
numbers, and so does each state of a tensor's memory. A write through an empty selection leaves the
state's number as it was.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ..ir.nodes import arguments, dtype, is_tensor, op, source
from .absences import Absence, Fact, fact_of, mask_of

WRITES = ("index_put", "index_add", "index_copy", "index_fill", "scatter", "scatter_add")
SMALL = 2**14  # elements; a constant up to this size may be made anew by each call
FRESH = -1  # the state of memory that has not been written since it was filled

Statement = tuple[int, int | None]  # the number of a Fact's root, and the Fact's value


def overwritten(x: Tensor, part: Tensor) -> Tensor:
    """Mark in a sketch that ``x`` is read after a write to ``part``, which shares its memory."""
    return x


def compute_alike(
    usual: fx.GraphModule, other: fx.GraphModule, absences: Iterable[Absence[Node]] = ()
) -> bool:
    """Return whether two sketches give the same logits if the absences hold.

    The absences are about nodes of ``other``. Both must also write the same to the model's own
    tensors.
    """
    table: dict[Hashable, int] = {}
    assumed = defaultdict[Statement, list[frozenset[tuple[int, int]]]](list)
    facts = [fact for absence in absences if (fact := fact_of(absence)) is not None]
    theirs = _Numbering(table, assumed).of_graph(other, facts)
    return theirs == _Numbering(table, assumed).of_graph(usual, [])


class _Numbering:
    """Numbers one sketch. Two that are compared share ``table``, and the ``assumed`` absences."""

    def __init__(
        self,
        table: dict[Hashable, int],
        assumed: dict[Statement, list[frozenset[tuple[int, int]]]],
    ) -> None:
        self.table = table
        self.assumed = assumed
        self.views: dict[Node, int] = {}  # which entries of which memory a node is
        self.values: dict[Node, int] = {}  # a node's view, with the memory's state at that node
        self.states: dict[int, int] = defaultdict(lambda: FRESH)  # by storage
        self.symbols: dict[sympy.Symbol, sympy.Expr] = {}  # each selection's size: 0, or a name
        self.stored: set[Node] = set()  # the model's own tensors, and views of them
        self.effects: list[int] = []  # the writes to the nodes in `stored`

    def of_graph(self, gm: fx.GraphModule, facts: list[Fact]) -> tuple[int, ...]:
        """Return the numbers of the logits and of all effects, with ``facts`` assumed too."""
        by_root = defaultdict(list)
        for fact in facts:
            by_root[fact.root].append(fact)
        for node in gm.graph.nodes:
            if node.op == "output":
                break
            self.views[node] = self._view(node)
            states = tuple(self.states[storage] for storage in _storages(node))
            self.values[node] = self._number(self.views[node], states)
            for fact in by_root[node]:
                self.assumed[self.values[node], fact.value].append(fact.picks)
            self._name_sizes(node)
        return self.values[source(gm.graph.output_node())], *self.effects

    def _number(self, *key: Hashable) -> int:
        return self.table.setdefault(key, len(self.table))

    def _view(self, node: Node) -> int:
        """Return the number of a node's view. If the node writes, renumber that memory's state."""
        if node.op == "placeholder":
            self.stored.add(node)
            return self._number("input", _identity(node))
        if node.target is overwritten:
            self._inherit(node)
            return self.views[source(node)]
        schema = getattr(node.target, "_schema", None)
        if op(node).removesuffix("_") in WRITES and self._writes_nothing(node):
            for old, new in zip(_storages(source(node)), _storages(node), strict=False):
                self.states[new] = self.states[old]
            return self.views[source(node)]
        shared = [x for x in node.all_input_nodes if set(_storages(x)) & set(_storages(node))]
        if schema is not None and schema.is_mutable:
            written = self._call(node, [])
            self.states.update(dict.fromkeys(_storages(node), written))
            if self.stored.intersection(shared or node.all_input_nodes[:1]):
                self.effects.append(written)
            return written
        # `lift_fresh` is declared as a view, but it brings in a tensor that this call has made.
        returns_a_view = schema is None or any(x.alias_info for x in schema.returns)
        if returns_a_view and "lift_fresh" not in op(node):
            self._inherit(node)
        return self._call(node, shared)

    def _inherit(self, node: Node) -> None:
        """Note that a view of one of the model's own tensors is the model's own too."""
        if node.all_input_nodes and node.all_input_nodes[0] in self.stored:
            self.stored.add(node)

    def _call(self, node: Node, viewed: list[Node]) -> int:
        """Number a call. For the operands in ``viewed``, what their memory holds does not count."""

        def spell(x: Any) -> Any:
            if isinstance(x, Node):
                return f"%{(self.views if x in viewed else self.values)[x]}"
            if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
                return x.node.expr.xreplace(self.symbols)
            return x

        return self._number(
            node.target, repr(fx.node.map_aggregate((node.args, node.kwargs), spell))
        )

    def _name_sizes(self, node: Node) -> None:
        """Name each size that depends on the tokens by the node that it comes from."""
        val = node.meta["val"]
        sizes = [x.shape if isinstance(x, Tensor) else x for x in tree_leaves(val) if x is not None]
        mask = mask_of(node)
        for symbol in free_unbacked_symbols(sizes):
            self.symbols.setdefault(symbol, sympy.Symbol(f"size_of_{self.values[node]}"))
            if mask is not None and not free_unbacked_symbols(mask.meta["val"].shape):
                if self._is_all_zero(mask):
                    self.symbols[symbol] = sympy.Integer(0)

    def _is_all_zero(self, mask: Node) -> bool:
        """Return whether an assumed absence covers the whole of a mask."""
        fact = fact_of(Absence(mask))
        assert fact is not None
        known = self.assumed.get((self.values[fact.root], fact.value), [])
        # Fewer picks mean a larger part of the tensor.
        return any(picks <= fact.picks for picks in known)

    def _writes_nothing(self, node: Node) -> bool:
        """Return whether an indexed write has an index that is shown to be empty."""
        named = arguments(node)
        indices = [x for x in named.get("indices") or [named["index"]] if is_tensor(x)]

        def is_empty(index: Node) -> bool:
            if dtype(index) == torch.bool:
                return self._is_all_zero(index)
            sizes = (size for size in index.meta["val"].shape if isinstance(size, torch.SymInt))
            return any(size.node.expr.xreplace(self.symbols) == 0 for size in sizes)

        return any(map(is_empty, indices))


def _storages(node: Node) -> list[int]:
    """Return an identifier for the memory of each of a node's results."""
    values = tree_leaves(node.meta["val"])
    return [x.untyped_storage()._cdata for x in values if isinstance(x, FakeTensor)]


def _identity(placeholder: Node) -> Hashable:
    """Return what tells an input apart, and is the same in each sketch of a model."""
    x = placeholder.meta["val"]
    if placeholder.target == "tokens":
        return "tokens"
    if type(x) is not Tensor or isinstance(x, nn.Parameter) or x.numel() > SMALL:
        return id(x)
    content = x.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return x.shape, x.dtype, hashlib.sha256(content.data).digest()
