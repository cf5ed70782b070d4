"""Bring every attention site to one ``attention`` node, on the KV heads alone.

    k = repeat_kv(k); v = repeat_kv(v)
    s = q @ k.mT * 0.25 + mask         ->    attention(q, k, v, score="add(mul(score, 0.25), ...)")
    out = softmax(s) @ v

A *site* is one attention operation in the graph, usually one for each layer. The node takes
queries, keys and values as [tokens, heads, width], and gives the output and the scores'
log-sum-exp, ``lse``. Sites that read the same keys and values are given the same nodes, so that
they can share a cache.

*Sinks*, which are extra columns in the softmax, become a factor on the output. Learned keys, as in
prefix tuning, become a term that is added to it. In learned sparse attention, the inputs of the
*indexer* that chooses each query's keys become further arguments of the node.
"""

import math
import operator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.errors import HOW_TO_CALL, UnsupportedModelError
from sh_compile.ops.attention import attention, precise
from sh_compile.ops.formula import select_heads
from ..analysis.provenance import Provenance
from ..analysis.sites import Operand, Site, find_sites
from ..ir import Emitter, before, facts, graphs
from ..ir.graphs import refusal
from ..ir.nodes import aten, dtype, op, sizes
from .learned_keys import Learned, attend_to_learned, set_apart


@dataclass(frozen=True)
class StoredVectors:
    """Where a site's keys or values come from: some heads of an operand, or a whole tensor."""

    operand: Operand
    holder: Node | None  # a tensor that has just these vectors, as the keys before repeat_kv
    numbers: Tensor  # [heads, width]; equal numbers prove equal values (`Provenance`)


def match_attention(gm: fx.GraphModule) -> fx.GraphModule:
    found = find_sites(gm)
    if not found:
        reason = "no attention was found, so there is no cache to bound"
        if any(op(node) in ("softmax", "scaled_dot_product_attention") for node in gm.graph.nodes):
            reason = f"no attention was found along the tokens. {HOW_TO_CALL}"
        raise UnsupportedModelError(facts(gm).model, "forward", reason)
    sites, learned = zip(*(set_apart(gm, site) for site in found), strict=True)
    for site in sites:
        module = graphs.module_path(site.output.node)
        for end in site.ends:
            facts(gm).limit_length(end, f"the mask or bias table of {module} ends there")
    provenance = Provenance(gm)
    plans = [_kv_heads(site, provenance) for site in sites]
    shared: dict[tuple[torch.Size, bytes], Node] = {}  # keys or values, by their numbers
    replacements: dict[Node, Node] = {}
    for site, own_learned, (order, keys, values) in zip(sites, learned, plans, strict=True):
        with before(gm, min([site.output.node, *site.scores.normalizers])) as emit:
            stored = []
            for vectors in (keys, values):
                identity = vectors.numbers.shape, vectors.numbers.numpy().tobytes()
                if identity not in shared:
                    shared[identity] = _stored(emit, vectors)
                stored.append(shared[identity])
            k, v = stored
            replacements |= _emit_site(emit, site, own_learned, order=order, k=k, v=v)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    return graphs.finish(gm)


def _numbers(operand: Operand, provenance: Provenance) -> Tensor:
    """Return the numbers [query heads, width] of the first token's keys or values."""
    numbers = provenance.of(operand.node).permute(operand.order)[0]
    return numbers.reshape(-1, numbers.shape[-1])[list(operand.heads)]


def _kv_heads(site: Site, provenance: Provenance) -> tuple[list[int], StoredVectors, StoredVectors]:
    """Group the query heads by the keys and values that they read.

    Return the query heads in the order of their groups, and then each group's keys and values.
    """
    keys = _numbers(site.scores.key, provenance)
    values = _numbers(site.value, provenance)
    groups: dict[bytes, list[int]] = {}
    for head, pair in enumerate(torch.cat([keys, values], 1)):
        groups.setdefault(pair.numpy().tobytes(), []).append(head)
    if len({len(heads) for heads in groups.values()}) != 1:
        raise refusal(site.output.node, "its KV heads serve unequal numbers of query heads")
    leaders = [heads[0] for heads in groups.values()]

    def vectors(operand: Operand, numbers: Tensor) -> StoredVectors:
        holder = provenance.holder(operand.node, numbers[leaders])
        return StoredVectors(_reorder(operand, leaders), holder, numbers[leaders])

    order = [head for heads in groups.values() for head in heads]
    return order, vectors(site.scores.key, keys), vectors(site.value, values)


def _reorder(operand: Operand, heads: list[int]) -> Operand:
    return replace(operand, heads=tuple(operand.heads[h] for h in heads))


def _by_head(emit: Emitter, operand: Operand) -> Node:
    """Return an operand as [tokens, heads, width], with its heads in the site's order."""
    count, *heads, width = (sizes(operand.node)[d] for d in operand.order)
    node = emit.permute(operand.node, operand.order)
    node = emit.reshape(node, [count, math.prod(size.fixed for size in heads), width])
    return emit.select(node, 1, list(operand.heads))


def _stored(emit: Emitter, vectors: StoredVectors) -> Node:
    if vectors.holder is None:
        return _by_head(emit, vectors.operand)
    return emit.time_first(vectors.holder, tuple(vectors.numbers.shape))


def _emit_site(
    emit: Emitter, site: Site, learned: Learned | None, *, order: list[int], k: Node, v: Node
) -> dict[Node, Node]:
    """Add a site's ``attention`` node. Return, for each node that it replaces, the new one.

    ``order`` lists the query heads so that those of one KV head are adjacent.
    """
    q = _by_head(emit, _reorder(site.scores.query, order))
    tables = [emit.constant("table", table) for table in site.tables]
    like = q.meta["val"].to(precise(dtype(q)))
    vals = like.new_empty((*like.shape[:2], sizes(v)[2].fixed)), like.new_empty(like.shape[:2])
    score = repr(select_heads(site.scores.formula, order))
    indexer = site.scores.indexer
    index = indexer.args if indexer else ()
    how = indexer.kwargs if indexer else {}
    node = emit.shaped(vals, attention, q, k, v, *index, score=score, tables=tables, **how)
    back = sorted(range(len(order)), key=order.__getitem__)  # the inverse of `order`
    output, lse = (emit.select(emit(operator.getitem, node, i), 1, back) for i in range(2))

    if learned is not None:
        query, keys, values = (_by_head(emit, x) for x in (site.scores.query, *learned))
        form = {"score": repr(site.scores.formula), "tables": tables}
        output, lse = attend_to_learned(emit, query, keys, values, output=output, lse=lse, **form)
    if site.scores.sinks:  # softmax over [scores, sinks] leaves the scores this share
        sinks = emit(aten.cat.default, [_by_head(emit, sink) for sink in site.scores.sinks], 2)
        sinks = emit(aten.logsumexp.default, emit.cast(sinks, like.dtype), [2])
        share = emit(aten.sigmoid.default, emit(aten.sub.Tensor, lse, sinks))
        output = emit(aten.mul.Tensor, output, emit(aten.unsqueeze.default, share, 2))

    def in_place_of(old: Node, new: Node) -> Node:
        return emit.reshape(emit.cast(new, dtype(old)), sizes(old))

    old = site.output.node
    dims = site.output.order
    output = emit.reshape(output, [sizes(old)[d] for d in dims])
    output = emit.permute(output, [dims.index(d) for d in range(len(dims))])
    normalizers = {n: in_place_of(n, emit.permute(lse, [1, 0])) for n in site.scores.normalizers}
    return {old: in_place_of(old, output), **normalizers}
