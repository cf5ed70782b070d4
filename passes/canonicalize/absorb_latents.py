"""Let latent attention (MLA) cache its latent, and not the keys and values that it expands to.

    k, v = split(linear(latent, W))             q' = cat(q_own @ W_k, q_shared)
    attention(q, cat(k, shared), v)      ->     c = cat(latent, shared)
                                                attention(q', c, c)[..., :rank] @ W_v.mT

``shared`` is the part of the keys that all heads have in common, such as the rotary part, and
``rank`` is the latent's width. One KV head is left, whose keys are its values too. A *site* is one
attention operation in the graph, usually one for each layer. One that does not match stays as it
is.

Shapes are written with N tokens and H heads. Each head has its own run of rows in W.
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
    """Rewrite each site whose keys and values are expanded from a latent."""
    provenance = Provenance(gm)
    # All sites are matched first, since a rewrite changes the graph that `provenance` describes.
    latents = {site: _match(site, provenance) for site in graphs.find(gm, attention)}
    for site, latent in latents.items():
        if latent is not None:
            with before(gm, site) as emit:
                _absorb(emit, site, latent)
    return graphs.finish(gm)


def _match(site: Node, provenance: Provenance) -> Latent | None:
    """Return how a site's keys and values come from a latent, or None if they do not.

    ``provenance`` numbers the elements of tensors, so that a copy has its original's number. The
    numbers in ``k`` and ``v`` thus tell which output of the expansion each element is.
    """
    q, k, v = (source(site, i) for i in range(3))  # each [N, heads, width]
    heads, value_width = (size.fixed for size in sizes(v)[1:])
    expansion = provenance.lineage(v)[0]  # the earliest tensor that the values are taken from
    if op(expansion) != "linear" or arguments(expansion)["bias"] is not None:
        return None
    if len(k.users) > 1:  # keys that another site reads too must stay as they are
        return None
    outputs, rank = (size.fixed for size in sizes(source(expansion, 1)))  # the shape of W
    if sizes(q)[1].fixed != heads or outputs % heads:  # each query head needs its own part of W
        return None
    if rank >= heads * value_width:  # the latent must be smaller than the values
        return None
    # A token's outputs must have consecutive numbers, so that a number less the first is a row.
    expanded = provenance.of_token(expansion).flatten()
    first_number = expanded[0]
    if not torch.equal(expanded, first_number + torch.arange(outputs)):
        return None

    key_numbers = provenance.of_token(k)  # [H, key width]
    key_rows = _rows_in_head(key_numbers - first_number, outputs // heads)
    value_rows = _rows_in_head(provenance.of_token(v) - first_number, outputs // heads)
    own = torch.nonzero(key_rows >= 0).flatten().tolist()
    shared = torch.nonzero(key_rows < 0).flatten().tolist()
    if not own or (value_rows < 0).any():  # some of the keys and all values must be expanded
        return None
    shared_numbers = key_numbers[0, shared]
    if (key_numbers[:, shared] != shared_numbers).any():  # the rest must be equal in all heads
        return None
    return Latent(
        expansion=expansion,
        key_rows=key_rows[own].tolist(),
        value_rows=value_rows.tolist(),
        own=own,
        shared=shared,
        holder=provenance.holder(k, shared_numbers),
    )


def _rows_in_head(rows: Tensor, rows_per_head: int) -> Tensor:
    """Turn rows of W [H, width] into one row for each column, counted within a head's part of W.

    A column gets -1 unless every head takes it from the same row of its own part.
    """
    head_starts = torch.arange(len(rows))[:, None] * rows_per_head
    within_head = rows - head_starts
    row = within_head[0]
    is_regular = (within_head == row).all(0) & (row >= 0) & (row < rows_per_head)
    return torch.where(is_regular, row, -1)


def _absorb(emit: Emitter, site: Node, latent: Latent) -> None:
    """Replace a site by one on the latent, with W moved to its queries and to its output."""
    q = source(site)
    k = source(site, 1)
    heads = sizes(q)[1].fixed
    outputs, rank = (size.fixed for size in sizes(source(latent.expansion, 1)))
    weight = emit.reshape(source(latent.expansion, 1), [heads, outputs // heads, rank])

    def by_head(x: Node, matrices: Node) -> Node:
        """Multiply each head by its own matrix: [N, H, I] and [H, I, O] give [N, H, O]."""
        heads_first = emit.permute(x, [1, 0, 2])
        return emit.permute(emit(aten.bmm.default, heads_first, matrices), [1, 0, 2])

    own_query = emit.select(q, 2, latent.own)
    key_weight = emit.select(weight, 1, latent.key_rows)  # W_k: [H, own, rank]
    query = by_head(own_query, key_weight)  # [N, H, rank]
    stored = emit.time_first(source(latent.expansion), (1, rank))  # the latent, as [N, 1, rank]
    if latent.shared:
        holder = latent.holder
        if holder is None:  # any head has the shared columns, so they are cut from the first
            holder = emit.select(emit.select(k, 1, [0]), 2, latent.shared)
        shared = emit.time_first(holder, (1, len(latent.shared)))  # [N, 1, shared]
        stored = emit(aten.cat.default, [stored, shared], 2)
        query = emit(aten.cat.default, [query, emit.select(q, 2, latent.shared)], 2)

    # A site returns its output and `lse`, the log-sum-exp of the scores, which does not change.
    output, lse = site.meta["val"]
    fakes = output.new_empty(query.meta["val"].shape), lse
    indexer = site.args[3:]  # the operands of sparse attention, if any
    absorbed = emit.shaped(fakes, attention, query, stored, stored, *indexer, **site.kwargs)
    mixed = emit.select(emit(operator.getitem, absorbed, 0), 2, list(range(rank)))  # [N, H, rank]
    mixed = emit.cast(mixed, dtype(weight))
    value_weight = emit.select(weight, 1, latent.value_rows)  # W_v: [H, value width, rank]
    values = by_head(mixed, emit.permute(value_weight, [0, 2, 1]))
    results = emit.cast(values, output.dtype), emit(operator.getitem, absorbed, 1)
    for user in list(site.users):
        user.replace_all_uses_with(results[result_number(user)])
