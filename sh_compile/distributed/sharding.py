"""One rank's share of a model: its part of the graph, of the weights and of the cache."""

from dataclasses import dataclass, replace

from torch import fx

from ..frontend.weights import identify
from ..layout import CacheSpec, Layout
from ..passes import MeasuredHead, Rank, Reader, facts, find_cache_spec, pipeline, whole_projections
from ..policies import Policy
from ..report import format_bytes
from ..runtime import Weights
from .ranks import Ranks


@dataclass(frozen=True)
class Share:
    """Which KV heads one rank holds. A *site* is one attention in the graph, a *store* its KV."""

    ranks: Ranks
    everyone: CacheSpec  # of the model before it was split
    heads: tuple[tuple[int, ...], ...]  # for each site, the KV heads that this rank has
    notes: tuple[str, ...]

    def of(self, whole: Layout, cache_spec: CacheSpec, policy: Policy) -> Layout:
        """Return the layout of this rank's heads, given that of the whole model."""
        budgets = {
            rank_store: [whole.slots[store][head] for head in heads]
            for rank_store, store, heads in zip(
                cache_spec.sites, whole.sites, self.heads, strict=True
            )
        }
        layout = cache_spec.lay_out(list(budgets.values()), whole.chunk, policy, whole.kv_bits)
        return replace(layout, recall=whole.recall)

    def all_heads(self, own: list[MeasuredHead]) -> list[MeasuredHead]:
        """Gather each rank's measured heads, once each, under their numbers in the whole model."""
        renumbered = [replace(x, kv_head=self.heads[x.site][x.kv_head]) for x in own]
        distinct = {(x.site, x.kv_head): x for x in self.ranks.gather(renumbered)}
        return list(distinct.values())


def shard(
    whole: fx.GraphModule, cells: list[fx.GraphModule], ranks: Ranks, read: Reader
) -> tuple[fx.GraphModule, list[fx.GraphModule], Weights, Share]:
    """Cut a model down to this rank's part, and read only the weights that this part needs.

    ``cells`` are the recurrent layers' graphs for one token, which every rank keeps whole.
    """
    everyone = find_cache_spec(whole)
    whole = pipeline.shard(whole, Rank(ranks.number, ranks.size, ranks.group.group_name), read)
    cells = [pipeline.shard_cell(cell, read) for cell in cells]
    tensors = [x for gm in (whole, *cells) for x in gm.state_dict().values()]

    sharding = facts(whole).sharding
    assert sharding is not None
    whole_heads = (tuple(range(everyone.stores[store].heads)) for store in everyone.sites)
    # A site that is not split lists no heads, and keeps all of them.
    heads = tuple(own or every for own, every in zip(sharding.kv_heads, whole_heads, strict=True))
    split = sum(map(bool, sharding.kv_heads))
    nbytes = {x.data_ptr(): x.nbytes for x in tensors}
    notes = [
        f"rank {ranks.number} of {ranks.size} holds {format_bytes(sum(nbytes.values()))} of "
        f"weights; {split} of {len(heads)} attention sites are split by KV head"
    ]
    if split < len(heads):
        notes.append(
            "the other sites and their caches are replicated: the ranks do not divide their KV "
            "heads, or their heads do not reach one output projection"
        )
    replicated = whole_projections(whole) + [facts(cell).model for cell in cells]
    if replicated:
        notes.append(f"replicated: embeddings, norms, {', '.join(replicated)}")
    weights = identify([x for x in tensors if x.is_floating_point() and x.ndim > 1])
    return whole, cells, weights, Share(ranks, everyone, heads, tuple(notes))
