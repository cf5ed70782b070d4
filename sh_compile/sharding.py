"""One rank's share of a model: its part of the graph, of the weights and of the cache."""

from __future__ import annotations

from dataclasses import dataclass

from torch import fx

from . import passes
from .cache.layout import Layout, Needs
from .hf.checkpoint import Checkpoint
from .ops.attention import attention
from .policies import Policy
from .ranks import Ranks
from .report import format_bytes


@dataclass(frozen=True)
class Share:
    ranks: Ranks
    everyone: Needs  # of the model before it was split
    heads: tuple[tuple[int, ...], ...]  # for each site, the KV heads that this rank has
    notes: tuple[str, ...]

    def of(self, whole: Layout, needs: Needs, policy: Policy) -> Layout:
        """This rank's heads of a layout that was made for the whole model."""
        budgets = {
            mine: [whole.slots[store][head] for head in heads]
            for mine, store, heads in zip(needs.sites, whole.sites, self.heads, strict=True)
        }
        return needs.lay_out(list(budgets.values()), whole.chunk, policy, whole.kv_bits)


def shard(
    whole: fx.GraphModule, cells: list[fx.GraphModule], ranks: Ranks, source: Checkpoint | None
) -> tuple[fx.GraphModule, list[fx.GraphModule], Share]:
    """This rank's graph and recurrent cells, with their weights read from ``source`` if given."""
    everyone = passes.find_needs(whole)
    whole = passes.shard_blocks(
        whole, passes.Rank(ranks.number, ranks.size, ranks.group.group_name)
    )
    read = passes.read_from_memory if source is None else source.read
    whole, *cells = (passes.cut_weights(gm, read) for gm in (whole, *cells))

    sites = passes.find(whole, attention)
    heads = tuple(
        site.meta.get("kv_heads") or tuple(range(everyone.stores[store].heads))
        for site, store in zip(sites, everyone.sites, strict=True)
    )
    split = sum("kv_heads" in site.meta for site in sites)
    weights = {w.data_ptr(): w.nbytes for gm in (whole, *cells) for w in gm.state_dict().values()}
    notes = [
        f"rank {ranks.number} of {ranks.size} holds {format_bytes(sum(weights.values()))} of "
        f"weights; {split} of {len(sites)} attention sites are split by KV head"
    ]
    if split < len(sites):
        notes.append(
            "the other sites and their caches are replicated: the ranks do not divide their KV "
            "heads, or their heads do not reach one output projection"
        )
    if replicated := passes.whole_projections(whole) + [cell.meta["model"] for cell in cells]:
        notes.append(f"replicated: embeddings, norms, {', '.join(replicated)}")
    return whole, cells, Share(ranks, everyone, heads, tuple(notes))
