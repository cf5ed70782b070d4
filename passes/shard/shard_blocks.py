"""Split attention by KV head, and feed-forward blocks by column and row, over several ranks.

    linear(act(linear(x, Up)), Down)     ->     h = act(linear(x, Up[mine]))
                                                all_reduce(linear(h, Down[:, mine]))

A *projection* is a matmul of each token's vector with a weight. Here a *block* is all the nodes
from some column-parallel projections to one row-parallel projection, which is its *end*.

Each projection is tried as an end. Every rank is given a part of the end's input, and that part is
traced back through the operations that nothing else needs, until it reaches the weights of other
projections. Fused weights and grouped queries need no rules, because they are just indices on the
way.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx import Node

from sh_compile.ops.attention import attention
from sh_compile.ops.experts import EXPERT_LINEAR
from sh_compile.ops.formula import parse, select_heads
from ..analysis import partitions
from ..analysis.partitions import Needed, Partition
from ..analysis.projections import Projection, as_projection
from ..ir import Sharding, before, facts, graphs
from ..ir.nodes import Size, arguments, aten, is_pointwise, op, result_number, sizes, source

collectives = torch.ops._c10d_functional
ALL_REDUCE = collectives.all_reduce.default

# For each node that is computed in parts, and each partition of it that is asked for: the
# partitions of its inputs that give it.
Block = dict[Node, dict[Partition, Needed]]


@dataclass(frozen=True)
class Rank:
    """One process among those that share a model."""

    number: int
    of: int  # the world size
    group: str  # the name of the process group


def shard_blocks(gm: fx.GraphModule, rank: Rank) -> fx.GraphModule:
    _splits_to_slices(gm)
    split_modules: set[str] = set()
    made: dict[tuple[Node, Partition], Node] = {}
    kv_heads: dict[Node, tuple[int, ...]] = {}
    for end in list(gm.graph.nodes):
        projection = as_projection(end)
        if projection is None or sizes(projection.x)[-1].fixed % rank.of:
            continue
        index = np.arange(sizes(projection.x)[-1].fixed).reshape(rank.of, -1)
        wanted = {
            projection.x: Partition.of(len(sizes(projection.x)) - 1, index),
            projection.weight: Partition.of(projection.inputs, index),
        }
        block = _trace_back(end, wanted)
        starts = list(filter(as_projection, block))
        # Two projections in a row, as in a low-rank adapter, are not worth a collective.
        if starts and any(op(node) == "attention" or is_pointwise(node) for node in block):
            splitter = _BlockSplitter(gm, rank, block=block, made=made, kv_heads=kv_heads)
            splitter.split(projection, wanted)
            split_modules |= set(map(graphs.module_path, [end, *starts]))
            for node in sorted([end, *block], reverse=True):
                gm.graph.erase_node(node)
    by_site = tuple(map(kv_heads.get, graphs.find(graphs.finish(gm), attention)))
    facts(gm).sharding = Sharding(by_site, frozenset(split_modules), rank.number, rank.group)
    return gm


def _splits_to_slices(gm: fx.GraphModule) -> None:
    """Replace each result of a split by a slice, which can be traced back on its own."""
    for node in [n for n in gm.graph.nodes if op(n) in ("split", "split_with_sizes")]:
        dim = arguments(node)["dim"]
        ends = [0, *itertools.accumulate(piece.shape[dim] for piece in node.meta["val"])]
        for user in list(node.users):
            with before(gm, user) as emit:
                start = ends[result_number(user)]
                end = ends[result_number(user) + 1]
                user.replace_all_uses_with(emit(aten.slice.Tensor, source(node), dim, start, end))
    graphs.finish(gm)


def _trace_back(end: Node, wanted: Needed) -> Block:
    """Find the nodes before ``end`` that can be computed in parts, from the last to the first.

    A node can if all its users need only parts of it. In this order, they have all been met by
    then.
    """
    # The inner dictionaries are sets that keep their order, so that all ranks make one graph.
    asked = {node: {part: None} for node, part in wanted.items()}
    in_part = {(end, node) for node in wanted}  # each user, with an input that it needs a part of
    block: Block = {}
    while asked:
        node = max(asked)
        needs = {part: partitions.needed(node, part) for part in asked.pop(node)}
        known = {part: needed for part, needed in needs.items() if needed is not None}
        if len(known) == len(needs) and all((user, node) in in_part for user in node.users):
            block[node] = known
            for needed in known.values():
                for x, part in needed.items():
                    asked.setdefault(x, {})[part] = None
                    in_part.add((node, x))
    return block


@dataclass
class _BlockSplitter:
    """Emits this rank's part of one block."""

    gm: fx.GraphModule
    rank: Rank
    block: Block
    made: dict[tuple[Node, Partition], Node]  # over all blocks, so that shared keys stay shared
    kv_heads: dict[Node, tuple[int, ...]]  # of each site that has been split

    def split(self, projection: Projection, wanted: Needed) -> None:
        """Replace the block's end by this rank's share of it, and a sum over the ranks."""
        end = projection.node
        x, weight = (self.part_of(node, part) for node, part in wanted.items())
        with before(self.gm, end) as emit:
            if op(end) == "expert_linear":
                total = emit(EXPERT_LINEAR, x, weight, end.args[2])
            else:
                total = emit(aten.linear.default, x, weight)
            total = emit.shaped(end.meta["val"], ALL_REDUCE, total, "sum", self.rank.group)
            total = emit.shaped(end.meta["val"], collectives.wait_tensor.default, total)
            if projection.bias is not None:
                total = emit(aten.add.Tensor, total, projection.bias)
        end.replace_all_uses_with(total)

    def part_of(self, node: Node, part: Partition) -> Node:
        """Return the node with this rank's part of ``node``, computed in parts or else cut out."""
        if (node, part) not in self.made:
            if node in self.block:
                self.made[node, part] = self._compute(node, part)
            else:
                with before(self.gm, node.next) as emit:
                    mine = emit.select(node, part.dim, list(part.index[self.rank.number]))
                self.made[node, part] = mine
        return self.made[node, part]

    def _compute(self, node: Node, part: Partition) -> Node:
        needed = self.block[node][part]
        mine = part.index[self.rank.number]
        inputs = {x: self.part_of(x, wanted) for x, wanted in needed.items()}
        args: Any = fx.map_arg(node.args, lambda n: inputs.get(n, n))
        kwargs: Any = fx.map_arg(node.kwargs, lambda n: inputs.get(n, n))
        if partitions.picks_along(node, part):  # the operand's part has just the picked entries
            return args[0]
        with before(self.gm, node) as emit:
            if node.target is attention:
                score = repr(select_heads(parse(kwargs["score"]), mine))
                vals = tuple(val[:, : len(mine)] for val in node.meta["val"])
                site = emit.shaped(vals, attention, *args, **{**kwargs, "score": score})
                self.kv_heads[site] = needed[source(node, 1)].index[self.rank.number]
                return site
            shape = sizes(node)
            shape[part.dim] = Size(0, len(mine))
            if op(node) == "expand":
                return emit(aten.expand.default, args[0], list(map(emit.size, shape)))
            if op(node) in ("reshape", "squeeze", "unsqueeze"):
                return emit.reshape(args[0], shape)
            return emit(node.target, *args, **kwargs)  # type: ignore[arg-type]
