"""Find attention sites by dataflow: SDPA, or a matmul with a softmax over a matmul.

A *site* is one attention operation in the graph, usually one for each layer. A *score formula* says
what an attention does to one score before the softmax, in terms of the raw ``score`` and the
positions ``query`` and ``key`` (``ops/formula.py``). A *time dimension* is one whose size grows
with T, the number of tokens.

The matcher starts at ``probabilities @ values``, and asks ``Elements`` for one element of the
probabilities. Whatever views and pointwise operations lie on the way back to ``queries @ keys``
become the formula. So scaling, soft caps, biases and masks need no patterns of their own.

A site may have *learned* keys and values before the first token's, as in prefix tuning, and
*sinks*, which are extra columns in the softmax that have no value. An *indexer* rates the keys for
each query in learned sparse attention, and the query attends only to the best.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.formula import KEY, QUERY, SCORE, Apply, Formula, Variable, rewrite
from sh_compile.ops.selection import indexer
from ..ir import graphs
from ..ir.graphs import refusal
from ..ir.nodes import Size, arguments, dtype, named_dims, op, sizes, source, time_dims
from .algebra import affine, as_tensor, call, known
from .elements import Elements
from .indices import Index, broadcast, ravel, unravel
from .masks import FAR, MaskProver
from .positions import index_ends

DIGITS = "9876543210"  # in an einsum, they name the dimensions of "...", counted from the right

PROBABILITY = Variable("probability")  # an element of the softmax's result
TAKEN = Variable("taken")  # whether the site's indexer gives the query this key


@dataclass(frozen=True)
class Operand:
    """A tensor with a time dimension, a width, and heads in all its other dimensions."""

    node: Node
    time: int  # this and `width` are numbers of dimensions
    width: int
    heads: tuple[int, ...]  # for each head of the site, which of this tensor's heads it uses

    @property
    def learned(self) -> int:
        """How many keys or values stand before the first token's."""
        return sizes(self.node)[self.time].fixed

    @property
    def order(self) -> list[int]:
        """The permutation to [time, heads..., width]."""
        rest = [d for d in range(len(sizes(self.node))) if d not in (self.time, self.width)]
        return [self.time, *rest, self.width]


@dataclass(frozen=True)
class Scores:
    """What goes into a site's softmax."""

    query: Operand
    key: Operand
    formula: Formula
    sinks: Sequence[Operand] = ()
    normalizers: Sequence[Node] = ()  # the model's own log-sum-exps of the scores
    indexer: Node | None = None  # with one, the formula holds for the keys that the indexer takes


@dataclass(frozen=True)
class Site:
    """One attention in a graph, as it was matched."""

    output: Operand
    value: Operand
    scores: Scores
    tables: Sequence[Tensor]  # that the formula reads
    ends: Sequence[int]  # the lengths past which the model would read outside an embedding


@dataclass(frozen=True)
class Matmul:
    """A matmul in einsum notation."""

    operands: tuple[tuple[Node, str], tuple[Node, str]]  # each with its dimensions' letters
    result: str

    @property
    def summed(self) -> list[str]:
        return [c for c in self.operands[0][1] if c not in self.result]


def as_matmul(node: Node) -> Matmul | None:
    """Return a node in einsum notation, or None if it is no product of two matrices."""
    if op(node) in ("matmul", "bmm", "mm"):
        equation = "...ik,...kj->...ij"
        a = source(node)
        b = source(node, 1)
    elif op(node) == "einsum" and len(arguments(node)["tensors"]) == 2:
        equation = arguments(node)["equation"].replace(" ", "")
        a, b = arguments(node)["tensors"]
    else:
        return None
    terms = equation.replace("->", ",").split(",")
    if len(terms) != 3 or min(len(sizes(a)), len(sizes(b))) < 2:
        return None
    left, right, result = map(_without_ellipsis, terms, (a, b, node))
    return Matmul(((a, left), (b, right)), result)


def _without_ellipsis(term: str, node: Node) -> str:
    """Return a term of an einsum with one character for each dimension of ``node``."""
    unnamed = len(sizes(node)) - len(term.replace("...", ""))
    return term.replace("...", DIGITS[len(DIGITS) - unnamed :])


def find_sites(gm: fx.GraphModule) -> list[Site]:
    """Return a graph's sites in order. Refuse what looks like attention but cannot be matched."""
    tokens = graphs.placeholder(gm, "tokens")
    from_tokens = graphs.descendants(gm, [tokens])
    varying = graphs.descendants(gm, [tokens], sizes=True)
    matcher = functools.partial(_Matcher, gm, from_tokens, varying)
    sites = []
    weights = {n for n in from_tokens if len(time_dims(n)) == 2}  # [..., queries, keys]
    for node in gm.graph.nodes:
        if op(node) == "scaled_dot_product_attention" and _runs_over_tokens(source(node, 1)):
            sites.append(matcher(node, time=-2, width=-1).match_sdpa())
        elif (matmul := as_matmul(node)) and weights & set(node.all_input_nodes):
            time, width = _time_and_width(node, matmul)
            sites.append(matcher(node, time=time, width=width).match(matmul))
    return sites


def _runs_over_tokens(keys: Node) -> bool:
    return bool(sizes(keys)[-2].per_token)


def _weights_and_values(matmul: Matmul) -> list[tuple[Node, str]]:
    """Return the operands of ``weights @ values``. The weights have two time dimensions."""
    return sorted(matmul.operands, key=lambda operand: -len(time_dims(operand[0])))


def _time_and_width(node: Node, matmul: Matmul) -> tuple[int, int]:
    """Return the time and width dimensions of the result of ``weights @ values``."""
    (weights, w), (_, v) = _weights_and_values(matmul)
    widths = [c for c in v if c not in w]
    times = [w[d] for d in time_dims(weights) if w[d] in matmul.result]
    if len(widths) != 1 or len(times) != 1 or len(matmul.summed) != 1:
        raise refusal(node, "this mixes positions, but not as attention weighs its values")
    return matmul.result.index(times[0]), matmul.result.index(widths[0])


class _Matcher:
    """Matches the site whose result is ``output``, with its dimensions ``time`` and ``width``."""

    def __init__(
        self,
        gm: fx.GraphModule,
        from_tokens: set[Node],
        varying: set[Node],
        output: Node,
        *,
        time: int,
        width: int,
    ) -> None:
        self.elements = Elements(gm, from_tokens, varying, self._leaf)
        shape = sizes(output)
        self.node = output
        self.time = time % len(shape)
        self.width = width % len(shape)
        # The site's heads are numbered as in its output.
        heads = {d: size.fixed for d, size in enumerate(shape) if d not in (self.time, self.width)}
        self.heads = math.prod(heads.values())
        numbers = unravel(known(torch.arange(self.heads)), list(heads.values()))
        index: dict[int, Formula] = {self.time: QUERY, self.width: 0}
        index |= zip(heads, numbers, strict=True)
        self.index: Index = tuple(index[d] for d in range(len(shape)))
        # What has been met on the way back from the output, in this order:
        self.learned = 0  # the number of learned keys, which get negative positions
        self.in_softmax = False
        self.query_and_key: tuple[Operand, Operand] | None = None
        self.indexer: Node | None = None
        self.scores: Scores | None = None

    @property
    def key(self) -> Formula:
        """A key's index in the model's tensors, where the learned keys come first."""
        return call("add", KEY, self.learned)

    def _operand(
        self, node: Node, index: Sequence[Formula], time: int, width: int, learned: int = 0
    ) -> Operand:
        shape = sizes(node)
        time = time % len(shape)
        width = width % len(shape)
        if time_dims(node) != [time] or shape[time] != Size(1, learned):
            raise refusal(node, "attention needs exactly one query, key and value for each token")
        rest = [d for d in range(len(shape)) if d not in (time, width)]
        flat = ravel([index[d] for d in rest], [shape[d].fixed for d in rest])
        return Operand(node, time, width, tuple(as_tensor(flat).expand(self.heads).tolist()))

    def match_sdpa(self) -> Site:
        node = self.node
        index = self.index
        named = arguments(self.node)
        if named["dropout_p"]:
            raise refusal(node, "attention uses dropout even in evaluation mode")

        def operand(x: Node, learned: int = 0) -> Operand:
            inner = list(broadcast(index, x))
            if named.get("enable_gqa"):
                group = sizes(node)[-3].fixed // sizes(x)[-3].fixed
                inner[-3] = call("floor_divide", index[-3], group)
            return self._operand(x, inner, time=-2, width=-1, learned=learned)

        self.learned = max(sizes(named["key"])[-2].fixed, 0)
        output = operand(node)
        query = operand(named["query"])
        key, value = (operand(named[name], self.learned) for name in ("key", "value"))
        scale = named["scale"]
        if isinstance(scale, Node):
            raise refusal(node, "the scale of the scores depends on the length of the sequence")
        scale = sizes(named["query"])[-1].fixed ** -0.5 if scale is None else scale
        score = call("mul", SCORE, scale)
        if named["is_causal"]:
            score = call("where", call("le", self.key, QUERY), score, -math.inf)
        if (mask := named["attn_mask"]) is not None:
            entry = self.elements.at(mask, broadcast((*index[:-1], self.key), mask))
            if dtype(mask) == torch.bool:
                score = call("where", entry, score, -math.inf)
            else:
                score = call("add", score, entry)
        scores = Scores(query, key, self._if_taken(score), indexer=self.indexer)
        return self._site(output, value, scores)

    def match(self, matmul: Matmul) -> Site:
        (weights, w), (values, v) = _weights_and_values(matmul)
        summed = matmul.summed[0]
        width = matmul.result[self.width]
        self.learned = max(sizes(values)[v.index(summed)].fixed, 0)
        by_letter = dict(zip(matmul.result, self.index, strict=True)) | {summed: self.key}
        output = self._operand(self.node, self.index, self.time, self.width)
        value_index = broadcast(tuple(by_letter[c] for c in v), values)
        value = self._operand(
            values, value_index, time=v.index(summed), width=v.index(width), learned=self.learned
        )
        weight = self.elements.at(weights, broadcast(tuple(by_letter[c] for c in w), weights))
        if weight != PROBABILITY or self.scores is None:
            raise refusal(self.node, "the attention weights are changed after the softmax")
        return self._site(output, value, self.scores)

    def _site(self, output: Operand, value: Operand, scores: Scores) -> Site:
        # The formula counts a negative index from the end of a table, but an embedding refuses it.
        tables = self.elements.tables
        ends = [
            end
            for row, rows in self.elements.embedded
            for end in index_ends(row, range(rows), tables)
        ]
        return Site(output=output, value=value, scores=scores, tables=tables, ends=ends)

    def _leaf(self, node: Node, index: Index) -> Formula | None:
        """Answer for the nodes at which ``Elements`` must stop, or else return None."""
        if len(time_dims(node)) != 2 or node not in self.elements.from_tokens:
            return None
        if op(node) == "softmax":
            return self._softmax(node, index)
        if node.target is indexer:
            return self._taken(node, index)
        if matmul := as_matmul(node):
            return self._scores(node, matmul, index)
        return None

    def _softmax(self, node: Node, index: Index) -> Formula:
        if self.in_softmax:
            raise refusal(node, "several softmaxes are combined before they weigh the values")
        self.in_softmax = True
        dim = arguments(node)["dim"]
        scores = source(node)
        pieces = [scores]
        if op(scores) == "cat" and arguments(scores)["dim"] % len(index) == dim:
            pieces = list(arguments(scores)["tensors"])
            scores = max(pieces, key=lambda piece: sizes(piece)[dim])
        offset = sum(sizes(piece)[dim].fixed for piece in pieces[: pieces.index(scores)])
        if affine(call("sub", index[dim], offset)) != affine(self.key) or QUERY not in index:
            raise refusal(node, "the softmax is not taken over the keys of each query")
        index = (*index[:dim], self.key, *index[dim + 1 :])
        time = index.index(QUERY)
        sinks = [self._operand(p, index, time, dim) for p in pieces if p is not scores]
        formula = self.elements.at(scores, index)
        if self.query_and_key is None:
            raise refusal(node, "the attention scores are not a product of queries and keys")
        # The site can give the model's own log-sum-exp, if that is laid out as [heads, queries].
        numbered = [i for d, i in enumerate(index) if d not in (time, dim)]
        shape = [s.fixed for d, s in enumerate(sizes(scores)) if d not in (time, dim)]
        normalizers = []
        if ravel(numbered, shape) == known(torch.arange(self.heads)) and time == dim - 1:
            sums = (user for user in scores.users if op(user) == "logsumexp")
            normalizers = [user for user in sums if named_dims(user) == [dim]]
        formula = self._if_taken(formula)
        self.scores = Scores(
            *self.query_and_key, formula, sinks=sinks, normalizers=normalizers, indexer=self.indexer
        )
        return PROBABILITY

    def _taken(self, node: Node, index: Index) -> Formula:
        if index != (QUERY, KEY) or self.indexer not in (None, node):
            raise refusal(node, "a site must take each query's keys from one indexer")
        self.indexer = node
        return TAKEN

    def _if_taken(self, formula: Formula) -> Formula:
        """Return the formula for the keys that an indexer takes, which must hide all others."""
        if self.indexer is None:
            return formula

        def given(taken: bool) -> Formula:
            def rule(part: Formula) -> Formula:
                if isinstance(part, Apply):
                    return call(part.op, *part.args)
                return taken if part == TAKEN else part

            return rewrite(formula, rule)

        if not MaskProver(given(False), self.elements.tables).hides(-FAR, FAR):
            raise refusal(self.node, "it attends to keys that its indexer has not taken")
        return given(True)

    def _scores(self, node: Node, matmul: Matmul, index: Index) -> Formula:
        """Note the queries and keys of ``queries @ keys``, whose element is the raw score."""
        if not self.in_softmax:
            raise refusal(node, "this attention has no softmax, so no key can be told unimportant")
        if self.query_and_key is not None or len(matmul.summed) != 1:
            raise refusal(node, "the attention scores are more than one product of two vectors")
        by_letter = dict(zip(matmul.result, index, strict=True)) | {matmul.summed[0]: 0}
        found = {}
        for x, letters in matmul.operands:
            inner = broadcast(tuple(by_letter[c] for c in letters), x)
            for role in {QUERY, self.key}.intersection(inner):
                width = letters.index(matmul.summed[0])
                learned = 0 if role == QUERY else self.learned
                time = inner.index(role)
                found[role] = self._operand(x, inner, time, width, learned=learned)
        if len(found) != 2:
            raise refusal(node, "the attention scores are shifted along time")
        self.query_and_key = found[QUERY], found[self.key]
        return SCORE
