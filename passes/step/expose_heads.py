"""Make a step return the queries and keys of its retrieval heads, freed of their positions.

    attention(rope(q, positions), rope(k, positions), v)
    return logits                 ->     return logits, cat([rope(k, 0), rope(q, FAR)])

A *retrieval head* finds earlier text, and recall searches with it (``layout/index_spec.py``). Every
key is made as if it stood at position 0, and every query as if it stood far behind it. So a score
does not depend on where the two tokens are, even if the text is longer than the model's positions.

No scheme of positions is known here. The operations between a site's projections and the site are
copied, and the copies get constant positions. If none of them reads the positions, as with learned
ones or ALiBi, the site's own queries and keys serve.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import Argument

from sh_compile.layout.index_spec import FEATURES, RetrievalHead
from sh_compile.ops import quantize, slots
from sh_compile.ops.attention import attention
from sh_compile.ops.cross_attention import cross_attention
from sh_compile.ops.shifts import carry_previous
from ..analysis.retrieval_heads import RetrievalHeads
from ..ir import Emitter, Origin, facts, graphs, steps
from ..ir.meta import set_origin
from ..ir.nodes import aten, is_size, op, site_form, sizes, source

FAR = 3000  # nearer, a head's liking for certain distances shows; at most 3/8 of the positions
PROJECTIONS = "linear", "rounded_linear", "embedding"
STATEFUL = attention, cross_attention, slots.running_sum, carry_previous


def expose_heads(gm: fx.GraphModule, chosen: RetrievalHeads) -> fx.GraphModule:
    """Add the features [tokens, vectors, width] to a step's results, as float32."""
    facts(gm).fake_mode = None
    sites = graphs.find(gm, attention)
    with gm.graph.inserting_before(gm.graph.output_node()):
        emit = Emitter(gm, Origin())
        moved = _MovedSites(emit)
        keys = []
        queries = []
        for head, mean_key in zip(chosen.spec.heads, chosen.mean_keys, strict=True):
            own_keys, own_queries = _vectors_of(moved, sites[head.site], head, mean_key)
            keys.append(own_keys)
            queries.append(own_queries)
        # A rotation spreads a key's large channels over all, so that four bits are enough.
        rotation = emit.constant("index_rotation", quantize.rotation(chosen.spec.width).float())
        features = emit(quantize.rotate, emit(aten.cat.default, keys + queries, 1), rotation)
        if sharding := facts(gm).sharding:
            collectives = torch.ops._c10d_functional
            features = emit(collectives.all_reduce.default, features, "sum", sharding.group)
            features = emit(collectives.wait_tensor.default, features)
    logits, updates = steps.results(gm)
    steps.set_results(gm, logits, updates | {FEATURES: features})
    return graphs.finish(gm)


def expose_all_heads(gm: fx.GraphModule) -> fx.GraphModule:
    """Make a step return only ``{site: (queries, keys)}``, to measure which heads retrieve."""
    facts(gm).fake_mode = None
    results: dict[Any, Argument] = {}
    with gm.graph.inserting_before(gm.graph.output_node()):
        moved = _MovedSites(Emitter(gm, Origin()))
        for number, site in enumerate(graphs.find(gm, attention)):
            results[number] = moved.queries(site), moved.keys(site)
    gm.graph.output_node().args = (results,)
    return graphs.finish(gm)


def _vectors_of(
    moved: "_MovedSites", site: Node, head: RetrievalHead, mean_key: np.ndarray
) -> tuple[Node, Node]:
    """Return one head's keys [tokens, 1, width], less their mean, and its queries.

    In a sharded model one rank gives them, and the others give zeros, so that their sum is right.
    """
    emit = moved.emit
    kv_head = _own_number(emit.gm, head)
    per_kv_head = sizes(source(site, 0))[1].fixed // sizes(source(site, 1))[1].fixed
    query_heads = [(kv_head or 0) * per_kv_head + number for number in head.query_heads]
    keys = emit.select(moved.keys(site), 1, [kv_head or 0])
    keys = emit(aten.sub.Tensor, keys, emit.constant("mean_key", torch.from_numpy(mean_key)))
    queries = emit.select(moved.queries(site), 1, query_heads)
    if kv_head is None:
        return emit(aten.zeros_like.default, keys), emit(aten.zeros_like.default, queries)
    return keys, queries


def _own_number(gm: fx.GraphModule, head: RetrievalHead) -> int | None:
    """Return a KV head's number in this graph, or None if another rank is to give its vectors."""
    sharding = facts(gm).sharding
    if sharding is None:
        return head.kv_head
    own = sharding.kv_heads[head.site]
    if own is None:  # every rank has the whole site
        return head.kv_head if sharding.rank == 0 else None
    return own.index(head.kv_head) if head.kv_head in own else None


class _MovedSites:
    """Adds nodes for the queries and keys that sites would get at constant positions."""

    def __init__(self, emit: Emitter) -> None:
        self.emit = emit
        gm = emit.gm
        real, self.positions = steps.real_and_positions(gm)
        ids = [x for x in steps.inputs(gm).tokens.users if x is not real and not is_size(x)]
        self.from_ids = graphs.descendants(gm, ids)
        self.from_positions = graphs.descendants(gm, [self.positions])
        self.far = min(FAR, facts(gm).longest * 3 // 8)
        self.copies: dict[int, dict[Node, Node]] = {}  # for each constant position

    def keys(self, site: Node) -> Node:
        return self.emit.cast(self._at(source(site, 1), position=0), torch.float32)

    def queries(self, site: Node) -> Node:
        """The queries include the site's scale."""
        queries = self.emit.cast(self._at(source(site, 0), self.far), torch.float32)
        return self.emit(aten.mul.Tensor, queries, site_form(site).scale)

    def _at(self, operand: Node, position: int) -> Node:
        """Copy what makes a site's operand out of its projections, for one constant position."""
        tail = graphs.reachable([operand], self._copied_inputs) if self._is_copied(operand) else ()
        if self.positions not in tail:
            return operand
        if position not in self.copies:
            constant = self.emit(_all_at, self.positions, position)
            self.copies[position] = {self.positions: constant}
        copies = self.copies[position]
        for node in sorted(set(tail) - set(copies)):
            copies[node] = self.emit.gm.graph.node_copy(node, lambda x: copies.get(x, x))
            set_origin(copies[node], Origin())  # the copy is no part of the user's modules
        return copies[operand]

    def _copied_inputs(self, node: Node) -> list[Node]:
        return [] if node is self.positions else list(filter(self._is_copied, node.all_input_nodes))

    def _is_copied(self, node: Node) -> bool:
        """Whether a node lies between the projections and a site, or follows from positions."""
        if is_size(node) or node.op != "call_function" or node.target in STATEFUL:
            return False
        if node in self.from_ids:
            return op(node) not in PROJECTIONS
        return node in self.from_positions


def _all_at(positions: Tensor, position: int) -> Tensor:
    return positions * 0 + position
