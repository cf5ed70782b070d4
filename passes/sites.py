"""Finding attention by dataflow: SDPA, or a product with a softmax over a product.

The matcher starts at ``probabilities @ values`` and asks for one element of the probabilities.
Whatever views and pointwise stages lie on the way back to ``queries @ keys`` become the site's
score formula, so scaling, soft caps, biases and masks need no patterns of their own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.formula import KEY, QUERY, SCORE, Formula, Variable

from . import graphs
from .algebra import affine, as_tensor, call, known
from .elements import Elements, Index, broadcast, ravel, unravel
from .graphs import TOKENS, arguments, op, refusal, sizes, source, time_dims

PROBABILITY = Variable("probability")


@dataclass(frozen=True)
class Operand:
    """A tensor with a time dimension, a width, and heads in all its other dimensions."""

    node: Node
    time: int
    width: int
    heads: tuple[int, ...]  # for each head of the site, which of this tensor's heads it uses

    @property
    def order(self) -> list[int]:
        """The permutation to [time, heads..., width]."""
        rest = [d for d in range(len(sizes(self.node))) if d not in (self.time, self.width)]
        return [self.time, *rest, self.width]


@dataclass
class Site:
    output: Operand
    value: Operand
    query: Operand = field(init=False)
    key: Operand = field(init=False)
    score: Formula = field(init=False)
    tables: list[Tensor] = field(init=False)
    sinks: list[Operand] = field(default_factory=list)  # extra columns in the softmax
    normalizers: list[Node] = field(default_factory=list)  # log-sum-exps of the scores


@dataclass(frozen=True)
class Product:
    """A matrix product in Einstein's notation."""

    operands: tuple[tuple[Node, str], tuple[Node, str]]
    result: str

    @property
    def summed(self) -> list[str]:
        return [c for c in self.operands[0][1] if c not in self.result]


def as_product(node: Node) -> Product | None:
    if op(node) in ("matmul", "bmm", "mm"):
        equation, a, b = "...ik,...kj->...ij", source(node), source(node, 1)
    elif op(node) == "einsum" and len(arguments(node)["tensors"]) == 2:
        equation, (a, b) = arguments(node)["equation"].replace(" ", ""), arguments(node)["tensors"]
    else:
        return None
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3 or min(len(sizes(a)), len(sizes(b))) < 2:
        return None
    left, right, result = (
        term.replace("...", "9876543210"[10 - (len(sizes(n)) - len(term) + 3) :])
        for term, n in zip(terms, (a, b, node), strict=True)
    )
    return Product(((a, left), (b, right)), result)


def find_sites(gm: fx.GraphModule) -> list[Site]:
    tokens = graphs.placeholder(gm, "tokens")
    from_tokens = graphs.descendants(gm, [tokens])
    varying = graphs.descendants(gm, [tokens], sizes=True)
    found = (_Matcher(gm, from_tokens, varying).match(node) for node in gm.graph.nodes)
    return [site for site in found if site is not None]


class _Matcher:
    """Matches one site."""

    def __init__(self, gm: fx.GraphModule, from_tokens: set[Node], varying: set[Node]) -> None:
        self.elements = Elements(gm, from_tokens, varying, self._leaf)
        self.softmax: Node | None = None
        self.product: Node | None = None

    def match(self, node: Node) -> Site | None:
        if op(node) == "scaled_dot_product_attention" and time_dims(source(node, 1)):
            self._from_sdpa(node)
        elif (product := as_product(node)) and self._weighs_values(product):
            self._from_product(node, product)
        else:
            return None
        self.site.tables = self.elements.tables
        return self.site

    def _weighs_values(self, product: Product) -> bool:
        return any(
            len(time_dims(x)) == 2 and x in self.elements.from_tokens for x, _ in product.operands
        )

    def _start(self, output: Node, time: int, width: int) -> Index:
        """Number the site's heads as its output does, and return the output's index."""
        shape = sizes(output)
        rest = [d for d in range(len(shape)) if d not in (time, width)]
        self.heads = math.prod(shape[d].fixed for d in rest)
        numbers = unravel(known(torch.arange(self.heads)), [shape[d].fixed for d in rest])
        index: dict[int, Formula] = {time: QUERY, width: 0, **dict(zip(rest, numbers, strict=True))}
        return tuple(index[d] for d in range(len(shape)))

    def _operand(self, node: Node, index: Sequence[Formula], time: int, width: int) -> Operand:
        shape = sizes(node)
        time, width = time % len(shape), width % len(shape)
        if time_dims(node) != [time] or shape[time] != TOKENS:
            raise refusal(node, "attention needs exactly one query, key and value for each token")
        rest = [d for d in range(len(shape)) if d not in (time, width)]
        flat = ravel([index[d] for d in rest], [shape[d].fixed for d in rest])
        return Operand(node, time, width, tuple(as_tensor(flat).expand(self.heads).tolist()))

    def _from_sdpa(self, node: Node) -> None:
        named, rank = arguments(node), len(sizes(node))
        if named["dropout_p"]:
            raise refusal(node, "attention uses dropout even in evaluation mode")
        index = self._start(node, rank - 2, rank - 1)

        def operand(x: Node) -> Operand:
            inner = list(broadcast(index, x))
            if named.get("enable_gqa"):
                group = sizes(node)[-3].fixed // sizes(x)[-3].fixed
                inner[-3] = call("floor_divide", index[-3], group)
            return self._operand(x, inner, -2, -1)

        site = self.site = Site(operand(node), operand(named["value"]))
        site.query, site.key = operand(named["query"]), operand(named["key"])
        scale = named["scale"]
        if isinstance(scale, Node):
            raise refusal(node, "the scale of the scores depends on the length of the sequence")
        scale = sizes(named["query"])[-1].fixed ** -0.5 if scale is None else scale
        site.score = call("mul", SCORE, scale)
        if named["is_causal"]:
            site.score = call("where", call("le", KEY, QUERY), site.score, -math.inf)
        if (mask := named["attn_mask"]) is not None:
            entry = self.elements.at(mask, broadcast((*index[:-1], KEY), mask))
            if graphs.dtype(mask) == torch.bool:
                site.score = call("where", entry, site.score, -math.inf)
            else:
                site.score = call("add", site.score, entry)

    def _from_product(self, node: Node, product: Product) -> None:
        (weights, w), (values, v) = sorted(product.operands, key=lambda x: -len(time_dims(x[0])))
        widths = [c for c in v if c not in w]
        times = [w[d] for d in time_dims(weights) if w[d] in product.result]
        if len(widths) != 1 or len(times) != 1 or len(product.summed) != 1:
            raise refusal(node, "this mixes positions, but not as attention weighs its values")
        time, width = product.result.index(times[0]), product.result.index(widths[0])
        index = self._start(node, time, width)
        by_letter = dict(zip(product.result, index, strict=True)) | {product.summed[0]: KEY}
        value_index = broadcast(tuple(by_letter[c] for c in v), values)
        self.site = Site(
            self._operand(node, index, time, width),
            self._operand(values, value_index, v.index(product.summed[0]), v.index(widths[0])),
        )
        weight = self.elements.at(weights, broadcast(tuple(by_letter[c] for c in w), weights))
        if weight != PROBABILITY:
            raise refusal(node, "the attention weights are changed after the softmax")

    def _leaf(self, node: Node, index: Index) -> Formula | None:
        if len(time_dims(node)) != 2 or node not in self.elements.from_tokens:
            return None
        if op(node) == "softmax":
            return self._softmax(node, index)
        if product := as_product(node):
            return self._scores(node, product, index)
        return None

    def _softmax(self, node: Node, index: Index) -> Formula:
        if self.softmax is not None:
            raise refusal(node, "several softmaxes are combined before they weigh the values")
        self.softmax, dim, scores = node, arguments(node)["dim"], source(node)
        pieces = [scores]
        if op(scores) == "cat" and arguments(scores)["dim"] % len(index) == dim:
            pieces = list(arguments(scores)["tensors"])
            scores = max(pieces, key=lambda piece: sizes(piece)[dim])
        offset = sum(sizes(piece)[dim].fixed for piece in pieces[: pieces.index(scores)])
        if affine(call("sub", index[dim], offset)) != {KEY: 1} or QUERY not in index:
            raise refusal(node, "the softmax is not taken over the keys of each query")
        index = (*index[:dim], KEY, *index[dim + 1 :])
        time = index.index(QUERY)
        self.site.sinks = [self._operand(p, index, time, dim) for p in pieces if p is not scores]
        self.site.score = self.elements.at(scores, index)
        if self.product is None:
            raise refusal(node, "the attention scores are not a product of queries and keys")
        numbered = [i for d, i in enumerate(index) if d not in (time, dim)]
        shape = [s.fixed for d, s in enumerate(sizes(scores)) if d not in (time, dim)]
        if ravel(numbered, shape) == known(torch.arange(self.heads)) and time == dim - 1:
            self.site.normalizers = [
                user
                for user in scores.users
                if op(user) == "logsumexp" and [d % len(index) for d in user.args[1]] == [dim]  # type: ignore[operator, union-attr]
            ]
        return PROBABILITY

    def _scores(self, node: Node, product: Product, index: Index) -> Formula:
        if self.softmax is None:
            raise refusal(node, "this attention has no softmax, so no key can be told unimportant")
        if self.product is not None or len(product.summed) != 1:
            raise refusal(node, "the attention scores are more than one product of two vectors")
        self.product = node
        by_letter = dict(zip(product.result, index, strict=True)) | {product.summed[0]: 0}
        found = {}
        for x, letters in product.operands:
            inner = broadcast(tuple(by_letter[c] for c in letters), x)
            for role in {QUERY, KEY}.intersection(inner):
                width = letters.index(product.summed[0])
                found[role] = self._operand(x, inner, inner.index(role), width)
        if len(found) != 2:
            raise refusal(node, "the attention scores are shifted along time")
        self.site.query, self.site.key = found[QUERY], found[KEY]
        return SCORE
