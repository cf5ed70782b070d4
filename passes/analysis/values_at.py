"""Whether two graphs compute the same at one length, where they differ only in their constants.

    mask = self.stored[:T, :T]     on one path through the model
    mask = ones(T, T).tril()       on another

The nodes that depend on the tokens are compared by value numbering: they must apply the same
operations to the same operands. The nodes that depend only on positions are computed at the given
length, and compared entry by entry.

A *canonical graph* runs one whole sequence, and has an ``attention`` node for each attention
operation. In such a graph a position's values do not depend on the length, so the result holds for
all shorter sequences too.
"""

import functools
import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from sh_compile.ops.attention import attention
from sh_compile.ops.formula import SCORE, Apply, Formula, evaluate, parse, walk
from ..ir import facts, graphs
from ..ir.nodes import dtype, is_tensor, op, site_form, source

LONGEST_COMPARED = 4096  # tokens; a mask has the square of that many entries
QUERIES_AT_ONCE = 256
# Two tables may differ by so many epsilons. A vectorised sine rounds the last few entries of a
# tensor in another way than the rest, so the same angle can give two results.
LAST_BITS = 4
# Each gives back its operand if the result has the same shape and type.
IDENTITIES = (
    "slice",
    "alias",
    "expand",
    "view",
    "_unsafe_view",
    "reshape",
    "clone",
    "contiguous",
    "detach",
    "to",
    "_to_copy",
)


def compute_the_same_at(a: fx.GraphModule, b: fx.GraphModule, length: int) -> bool:
    """Return whether two graphs are shown to give the same logits on any ``length`` tokens."""
    if length > LONGEST_COMPARED:
        return False
    table = _Table()
    return _Numbering(a, length, table).of_logits() == _Numbering(b, length, table).of_logits()


class _Table:
    """Gives equal numbers to equal keys and to equal tensors. Two graphs share one."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}
        self.tensors: dict[Hashable, list[Tensor]] = {}

    def of(self, *key: Hashable) -> int:
        return self.numbers.setdefault(key, len(self.numbers))

    def of_tensor(self, x: Tensor) -> int:
        kind = x.shape, x.dtype, x.device
        alike = self.tensors.setdefault(kind, [])
        place = next((i for i, other in enumerate(alike) if _are_equal(x, other)), len(alike))
        if place == len(alike):
            alike.append(x)
        return self.of(kind, place)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if not (a.is_floating_point() or a.is_complex()) or a.dtype.itemsize < 4:
        return torch.equal(a, b)
    noise = LAST_BITS * torch.finfo(a.dtype).eps
    return torch.equal(a, b) or torch.allclose(a, b, rtol=noise, atol=noise)


def _values_read(node: Node) -> list[Node]:
    """Return the operands of which a node reads more than the shape and the type."""
    name = op(node)
    if name == "sym_size" or name.startswith("new_") or name.endswith("_like"):
        return []
    return node.all_input_nodes[:1] if name.endswith("_as") else node.all_input_nodes


class _Numbering:
    """Numbers the nodes of one graph that depend on the tokens, and computes the others."""

    def __init__(self, gm: fx.GraphModule, length: int, table: _Table) -> None:
        self.gm = gm
        self.length = length
        self.table = table
        self.numbers: dict[Node, int] = {}  # of the nodes that depend on the tokens
        self.value = functools.cache(self._value)
        self.digests: dict[Hashable, bytes] = {}

    @torch.no_grad()
    def of_logits(self) -> int:
        logits = source(self.gm.graph.output_node())
        for node in graphs.ancestors([logits]):
            if node.op == "placeholder" or any(x in self.numbers for x in _values_read(node)):
                self.numbers[node] = self._number(node)
        return self.numbers[logits]

    def _number(self, node: Node) -> int:
        if node.op == "placeholder":
            return self.table.of("tokens")
        if op(node) in IDENTITIES and self._looks(node) == self._looks(source(node)):
            if source(node) in self.numbers:
                return self.numbers[source(node)]
        kwargs = self._site(node) if node.target is attention else node.kwargs
        return self.table.of(node.target, repr(fx.map_arg((node.args, kwargs), self._operand)))

    def _operand(self, node: Node) -> Any:
        """Return what stands for an operand in a key: "%" and its number, or a plain value."""
        if node in self.numbers:
            return f"%{self.numbers[node]}"
        value = self.value(node)
        if isinstance(value, nn.Parameter):
            return f"%{self.table.of(id(value))}"
        return f"%{self.table.of_tensor(value)}" if isinstance(value, Tensor) else value

    def _looks(self, node: Node) -> tuple[list[int], torch.dtype]:
        """Return a node's shape at the compared length, and its dtype."""

        def at_length(size: int | torch.SymInt) -> int:
            expr = sympy.sympify(size if isinstance(size, int) else size.node.expr)
            return int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(self.length))))

        return list(map(at_length, node.meta["val"].shape)), dtype(node)

    def _value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return graphs.attribute(self.gm, node)
        if node in self.numbers and is_tensor(node):  # only its shape and type are read
            shape, kind = self._looks(node)
            return torch.zeros((), dtype=kind, device=facts(self.gm).device).expand(shape)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _site(self, node: Node) -> dict[str, Any]:
        """Return an attention's settings, with each mask or bias given by a hash of its entries."""
        form = site_form(node)
        tables = [graphs.attribute(self.gm, x) for x in form.tables]

        def spell(part: Formula) -> object:
            if not isinstance(part, Apply):
                return part
            if SCORE in walk(part):
                return part.op, *map(spell, part.args)
            key = part, *map(self.table.of_tensor, tables)
            if key not in self.digests:
                self.digests[key] = self._digest(part, tables, form.window or self.length)
            return self.digests[key]

        window, span = (n if n and n < self.length else None for n in (form.window, form.span))
        settings = form._replace(window=window, span=span, tables=())._asdict()
        return settings | {"score": repr(spell(parse(form.score)))}

    def _digest(self, part: Formula, tables: Sequence[Tensor], window: int) -> bytes:
        """Hash a formula's values for each query and each key that the query may see."""
        digest = hashlib.sha256()
        keys = torch.arange(self.length, device=facts(self.gm).device)
        for queries in keys[:, None].split(QUERIES_AT_ONCE):
            variables = {
                "score": torch.zeros((), device=keys.device),
                "query": queries,
                "key": keys,
            }
            values = evaluate(part, variables, tables, (-1, 1, 1))
            is_seen = (keys <= queries) & (queries - keys < window)
            # Adding zero makes one number of 0.0 and -0.0.
            digest.update((torch.where(is_seen[None], values, 0) + 0.0).float().cpu().numpy().data)
        return digest.digest()
