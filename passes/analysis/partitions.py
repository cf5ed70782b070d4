"""For tensor parallelism: which parts of its inputs an operation needs for a part of its result.

    part(a * b)                 =     part(a) * part(b)
    part(linear(x, W))          =     linear(x, rows of W)
    part(attention(q, k, v))    =     attention(part(q), its heads of k, its heads of v)

Each rule takes a node and the partition of its result, and returns the partitions of its inputs, or
None. An operation without a rule is computed whole on every rank, so a gap here costs memory and
never correctness.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch.fx import Node

from ..ir import graphs, nodes
from ..ir.nodes import Size, arguments, is_tensor, named_dims, op, sizes, source, time_dims
from .projections import as_projection


@dataclass(frozen=True)
class Partition:
    """Which entries along ``dim`` each rank computes.

    Every rank plans for all ranks, so that they reach the same decisions without talking.
    """

    dim: int
    index: tuple[tuple[int, ...], ...]  # [ranks, entries]

    @classmethod
    def of(cls, dim: int, index: np.ndarray) -> Partition:
        return cls(dim, tuple(map(tuple, index.tolist())))


Needed = dict[Node, Partition]  # the inputs left out are needed whole


def needed(node: Node, part: Partition) -> Needed | None:
    """Return the partitions of a node's inputs that give this one of its result, if known."""
    if (projection := as_projection(node)) is not None:
        if part.dim != len(sizes(node)) - 1:
            return None
        bias = {} if projection.bias is None else {projection.bias: replace(part, dim=0)}
        return {projection.weight: replace(part, dim=projection.outputs), **bias}
    rule = _broadcast if nodes.is_pointwise(node) else RULES.get(op(node))
    return None if rule is None else rule(node, part)


def _broadcast(node: Node, part: Partition) -> Needed:
    """A pointwise operation needs the same part of each operand that is not broadcast there."""
    from_end = part.dim - len(sizes(node))
    return {
        x: replace(part, dim=from_end + len(sizes(x)))
        for x in filter(is_tensor, node.all_input_nodes)
        if len(sizes(x)) >= -from_end and sizes(x)[from_end] != Size(0, 1)
    }


def _reshape(node: Node, part: Partition) -> Needed | None:
    """Return the operand's partition that has the same elements, if any dimension has one."""
    x = source(node)

    def describe(n: Node, dim: int) -> tuple[int, int, bool]:
        """Return a dimension's stride, its stride times its size, and whether it follows time."""
        counts = [size.per_token + size.fixed for size in sizes(n)]  # for one token
        after_time = all(time < dim for time in time_dims(n))
        return math.prod(counts[dim + 1 :]), math.prod(counts[dim:]), after_time

    def spread(index: np.ndarray, stride: int) -> np.ndarray:
        """Turn each rank's entries of a dimension into the offsets of all their elements."""
        return (index[..., None] * stride + np.arange(stride)).reshape(len(index), -1)

    stride, extent, side = describe(node, part.dim)
    offsets = spread(np.array(part.index), stride)
    for dim in set(range(len(sizes(x)))) - set(time_dims(x)):
        inner_stride, inner_extent, inner_side = describe(x, dim)
        if inner_side == side and inner_extent % extent == 0:
            wanted = np.hstack([offsets + start for start in range(0, inner_extent, extent)])
            index = wanted[:, ::inner_stride] // inner_stride
            if np.array_equal(spread(index, inner_stride), wanted):
                return {x: Partition.of(dim, index)}
    return None


def _permute(node: Node, part: Partition) -> Needed:
    return {source(node): replace(part, dim=nodes.permutation(node)[part.dim])}


def picks_along(node: Node, part: Partition) -> bool:
    """Return whether a node only picks entries of the partitioned dimension."""
    picks = op(node) in ("slice", "index_select")
    return picks and arguments(node)["dim"] % len(sizes(node)) == part.dim


def _pick(node: Node, part: Partition) -> Needed | None:
    """A slice or a constant ``index_select`` needs the entries that it picks for each rank."""
    x = source(node)
    named = arguments(node)
    if not picks_along(node, part):
        return {x: part}
    if op(node) == "slice" and len(node.all_input_nodes) == 1:
        picked = np.arange(sizes(x)[part.dim].fixed)[named["start"] : named["end"] : named["step"]]
    elif op(named.get("index")) == "get_attr":
        picked = np.array(graphs.attribute(graphs.owner(node), named["index"]).tolist())
    else:
        return None
    return {x: Partition.of(part.dim, picked[np.array(part.index)])}


def _select(node: Node, part: Partition) -> Needed:
    removed = arguments(node)["dim"] % len(sizes(source(node)))
    return {source(node): replace(part, dim=part.dim + (removed <= part.dim))}


def _join(node: Node, part: Partition) -> Needed | None:
    named = arguments(node)
    if (along := named["dim"] % len(sizes(node))) == part.dim:
        return None
    dim = part.dim - (op(node) == "stack" and along < part.dim)
    return dict.fromkeys(named["tensors"], replace(part, dim=dim))


def _reduce(node: Node, part: Partition) -> Needed | None:
    reduced = named_dims(node)
    keeps = arguments(node).get("keepdim")
    dim = [d for d in range(len(sizes(source(node)))) if keeps or d not in reduced][part.dim]
    return None if dim in reduced else {source(node): replace(part, dim=dim)}


def _norm(node: Node, part: Partition) -> Needed | None:
    untouched = len(sizes(node)) - len(arguments(node)["normalized_shape"])
    return {source(node): part} if part.dim < untouched else None


def _attention(node: Node, part: Partition) -> Needed | None:
    """Each rank takes whole KV heads, with all the query heads that share them."""
    q, k, v = (source(node, i) for i in range(3))
    group = sizes(q)[1].fixed // sizes(k)[1].fixed
    heads = np.array(part.index)
    kv_heads = heads[:, ::group] // group
    whole_groups = (kv_heads[..., None] * group + np.arange(group)).reshape(len(heads), -1)
    if part.dim != 1 or not np.array_equal(heads, whole_groups):
        return None
    return {q: part, k: Partition.of(1, kv_heads), v: Partition.of(1, kv_heads)}


def _getitem(node: Node, part: Partition) -> Needed | None:
    """The results of an ``attention`` node are split by head, as the node is."""
    site = source(node)
    return {site: part} if op(site) == "attention" and _attention(site, part) else None


RULES: dict[str, Callable[[Node, Partition], Needed | None]] = {
    **dict.fromkeys(("reshape", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("permute", "transpose", "t"), _permute),
    **dict.fromkeys(("slice", "index_select"), _pick),
    **dict.fromkeys(("cat", "stack"), _join),
    **dict.fromkeys(("mean", "sum", "amax", "logsumexp", "var"), _reduce),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    "select": _select,
    "expand": _broadcast,
    "attention": _attention,
    "getitem": _getitem,
}
