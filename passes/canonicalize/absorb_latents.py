"""Let latent attention (MLA) cache its latent, and not the keys and values that it expands to.

    k, v = split(linear(latent, W))             q' = cat(q_own @ W_k, q_shared)
    attention(q, cat(k, shared), v)      ->     c = cat(latent, shared)
                                                attention(q', c, c)[..., :rank] @ W_v.mT

``shared`` is the part of the keys that all heads have in common, such as the rotary part, and
``rank`` is the latent's width. One KV head is left, whose keys are its values too. A *site* is one
attention operation in the graph, usually one for each layer. One that does not match stays as it
is.
"""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.attention import attention
from ..analysis.provenance import Provenance
from ..ir import Emitter, before, graphs
from ..ir.nodes import arguments, aten, dtype, op, result_number, sizes, source


@dataclass(frozen=True)
class Latent:
    """How a site's keys and values are expanded from a latent vector."""

    expansion: Node  # linear(latent, W), whose outputs are grouped by head
    key_rows: list[int]  # the rows of each head's part of W that make its keys
    value_rows: list[int]  # those that make its values
    own: list[int]  # the columns of the keys that come from the latent
    shared: list[int]  # the others, which are the same for all heads
    holder: Node | None  # the tensor with just the shared columns, if the model has one


def absorb_latents(gm: fx.GraphModule) -> fx.GraphModule:
    provenance = Provenance(gm)
    sites = graphs.find(gm, attention)
    for site, latent in [(site, _match(site, provenance)) for site in sites]:
        if latent is not None:
            with before(gm, site) as emit:
                _absorb(emit, site, latent)
    return graphs.finish(gm)


def _match(site: Node, provenance: Provenance) -> Latent | None:
    """Return how a site's keys and values come from a latent, or None if they do not.

    ``provenance`` numbers the elements of tensors, so that a copy has its original's number.
    """
    q, k, v = (source(site, i) for i in range(3))
    heads, width = (size.fixed for size in sizes(v)[1:])
    expansion = provenance.lineage(v)[0]
    # Keys that another site reads too must stay as they are.
    if op(expansion) != "linear" or arguments(expansion)["bias"] is not None or len(k.users) > 1:
        return None
    outputs, rank = (size.fixed for size in sizes(source(expansion, 1)))
    # Each query head needs its own part of W, and the latent must be smaller than the values.
    if sizes(q)[1].fixed != heads or rank >= heads * width or outputs % heads:
        return None
    first = provenance.of_token(expansion).flatten()
    if len(first) != outputs or not torch.equal(first, first[0] + torch.arange(outputs)):
        return None

    def rows(numbers: Tensor) -> Tensor:
        """Return, for each column, its row in every head's part of W, or -1."""
        row = numbers - first[0] - torch.arange(heads)[:, None] * (outputs // heads)
        regular = (row == row[0]).all(0) & (row[0] >= 0) & (row[0] < outputs // heads)
        return torch.where(regular, row[0], -1)

    keys = provenance.of_token(k)
    key_rows = rows(keys)
    value_rows = rows(provenance.of_token(v))
    own, shared = (torch.nonzero(x).flatten().tolist() for x in (key_rows >= 0, key_rows < 0))
    if not own or (value_rows < 0).any() or (keys[:, shared] != keys[0, shared]).any():
        return None
    holder = provenance.holder(k, keys[0, shared])
    return Latent(expansion, key_rows[own].tolist(), value_rows.tolist(), own, shared, holder)


def _absorb(emit: Emitter, site: Node, latent: Latent) -> None:
    """Replace a site by one on the latent, with W moved to its queries and to its output."""
    q = source(site)
    k = source(site, 1)
    heads = sizes(q)[1].fixed
    outputs, rank = (size.fixed for size in sizes(source(latent.expansion, 1)))
    weight = emit.reshape(source(latent.expansion, 1), [heads, outputs // heads, rank])

    def by_head(x: Node, matrices: Node) -> Node:  # [N, H, I] @ [H, I, O]
        return emit.permute(emit(aten.bmm.default, emit.permute(x, [1, 0, 2]), matrices), [1, 0, 2])

    query = by_head(emit.select(q, 2, latent.own), emit.select(weight, 1, latent.key_rows))
    stored = emit.time_first(source(latent.expansion), (1, rank))
    if latent.shared:
        holder = latent.holder or emit.select(emit.select(k, 1, [0]), 2, latent.shared)
        shared = emit.time_first(holder, (1, len(latent.shared)))
        stored = emit(aten.cat.default, [stored, shared], 2)
        query = emit(aten.cat.default, [query, emit.select(q, 2, latent.shared)], 2)

    # `lse` is the log-sum-exp of the scores, which the rewrite does not change.
    output, lse = site.meta["val"]
    vals = output.new_empty(query.meta["val"].shape), lse
    absorbed = emit.shaped(vals, attention, query, stored, stored, *site.args[3:], **site.kwargs)
    mixed = emit.select(emit(operator.getitem, absorbed, 0), 2, list(range(rank)))
    mixed = emit.cast(mixed, dtype(weight))
    values = by_head(mixed, emit.permute(emit.select(weight, 1, latent.value_rows), [0, 2, 1]))
    results = emit.cast(values, output.dtype), emit(operator.getitem, absorbed, 1)
    for user in list(site.users):
        user.replace_all_uses_with(results[result_number(user)])
