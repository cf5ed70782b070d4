"""Find the state that a graph's attention sites need, whatever the budget.

A *site* is one attention operation in the graph, usually one for each layer. A *store* is the
cached keys and values that one or more sites read. The *cache spec* lists the stores, and says
which one each site reads.
"""

from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.layout import CacheSpec, Store, dtype_name
from sh_compile.ops.attention import attention
from ..ir import graphs
from ..ir.nodes import dtype, site_form, site_index, sizes, source
from .provenance import Provenance


class _Read(NamedTuple):
    """What a site reads of earlier tokens. Sites that read the same share a store."""

    keys: Node
    values: Node
    # In learned sparse attention, an indexer chooses the keys that a query attends to.
    index_keys: Node | None  # what the indexer rates
    selected: int | None  # how many keys it takes
    run: int  # how many adjacent tokens share an index key

    @classmethod
    def by(cls, site: Node) -> "_Read":
        form = site_form(site)
        indexer_inputs = site_index(site)  # queries, keys and weights
        index_keys = indexer_inputs[1] if indexer_inputs else None
        return cls(source(site, 1), source(site, 2), index_keys, form.selected, form.run)


def find_cache_spec(gm: fx.GraphModule) -> CacheSpec:
    """Return the cache spec of a graph whose sites are ``attention`` nodes."""
    reads = {site: _Read.by(site) for site in graphs.find(gm, attention)}
    distinct = list(dict.fromkeys(reads.values()))
    provenance = Provenance(gm)
    counted = torch.empty(0, dtype=torch.int64)
    stores = []
    for read in distinct:
        k, v, index_keys, selected, run = read
        readers = [site_form(site) for site in reads if reads[site] == read]
        windows = [form.window for form in readers]
        spans = {form.span for form in readers}
        # `token_bytes` is what a token costs in the model's own full cache, for comparison. Equal
        # values get equal numbers from `provenance`, and each is counted only once.
        held = [provenance.of_token(x).flatten() for x in (k, v)]
        if index_keys is not None:  # and one index key for a run of tokens
            held.append(provenance.of_token(index_keys).flatten()[::run])
        numbers = torch.cat(held).unique()
        numbers = numbers[~torch.isin(numbers, counted)]
        counted = torch.cat([counted, numbers])
        kind = min(dtype(k), dtype(v), key=lambda t: t.itemsize)
        stores.append(
            Store(
                heads=sizes(k)[1].fixed,
                key_width=sizes(k)[2].fixed,
                value_width=0 if v is k else sizes(v)[2].fixed,  # a latent is key and value
                dtype=dtype_name(kind),
                window=None if None in windows else max(filter(None, windows)),
                span=spans.pop() if len(spans) == 1 else None,
                token_bytes=len(numbers) * kind.itemsize,
                selected=selected,
                index_width=None if index_keys is None else sizes(index_keys)[2].fixed,
            )
        )
    return CacheSpec(tuple(map(distinct.index, reads.values())), tuple(stores), recurrent=())
