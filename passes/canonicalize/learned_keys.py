"""A part of ``match_attention``: learned keys and values before the first token's.

                                                  y, lse = attention(q, k, v)
    attention(q, cat(K, k), cat(V, v))     ->     shares = softmax(cat(lse, q @ K.mT))
                                                  shares[:1] * y + shares[1:] @ V

Prefix tuning makes such keys. They are the same for every sequence, so they stay out of the cache.
``lse`` is the log-sum-exp of a query's scores for the tokens' keys. A *site* is one attention
operation in the graph, usually one for each layer.
"""

from dataclasses import replace
from typing import NamedTuple

from torch import fx
from torch.fx import Node

from sh_compile.ops.attention import score_learned_keys
from sh_compile.ops.formula import LENGTH, walk
from ..analysis.sites import Operand, Site
from ..ir import Emitter, before, graphs
from ..ir.graphs import refusal
from ..ir.nodes import Size, aten, dtype
from .entries import Entries, Reading, UnreadableError


class Learned(NamedTuple):
    """The keys and values that a site has before its first token's."""

    keys: Operand
    values: Operand


def set_apart(gm: fx.GraphModule, site: Site) -> tuple[Site, Learned | None]:
    """Return the site on its tokens' keys and values alone, and its learned ones if any."""
    if not (count := site.value.learned):
        return site, None
    if LENGTH in walk(site.scores.formula):
        raise refusal(site.output.node, "its scores depend on the length of the whole sequence")
    varying = graphs.descendants(gm, [graphs.placeholder(gm, "tokens")], sizes=True)

    def parts(x: Operand) -> tuple[Operand, Operand]:
        with before(gm, x.node) as emit:
            own = Entries(emit, varying).at(x.node, Reading(x.time, count, first=count))
            fixed = Entries(emit, varying, Size(0, count))
            first = fixed.at(x.node, Reading(x.time, 0, last=count - 1))
        return replace(x, node=own), replace(x, node=first)

    try:
        key, keys = parts(site.scores.key)
        value, values = parts(site.value)
    except UnreadableError:
        reason = "it has more keys than tokens, and the others are not learned constants"
        raise refusal(site.output.node, reason) from None
    return replace(site, value=value, scores=replace(site.scores, key=key)), Learned(keys, values)


def attend_to_learned(
    emit: Emitter, query: Node, keys: Node, values: Node, *, output: Node, lse: Node, **form: object
) -> tuple[Node, Node]:
    """Return a site's output and log-sum-exp, with the learned keys and values taken in.

    ``keys`` and ``values`` are [learned, heads, width]. ``output`` and ``lse`` are the site's
    results on the tokens alone, and ``form`` has its ``score`` formula and ``tables``.
    """
    query, keys, values = (emit.cast(x, dtype(output)) for x in (query, keys, values))
    raw = emit(aten.einsum.default, "thd,nhd->thn", [query, keys])
    scores = emit.shaped(raw.meta["val"], score_learned_keys, raw, emit.places(), **form)
    joined = emit(aten.cat.default, [emit(aten.unsqueeze.default, lse, 2), scores], 2)
    shares = emit(aten.softmax.int, joined, 2)
    own = emit(aten.mul.Tensor, output, emit(aten.slice.Tensor, shares, 2, 0, 1))
    learned_shares = emit(aten.slice.Tensor, shares, 2, 1)
    others = emit(aten.einsum.default, "thn,nhd->thd", [learned_shares, values])
    return emit(aten.add.Tensor, own, others), emit(aten.logsumexp.default, joined, [2])
