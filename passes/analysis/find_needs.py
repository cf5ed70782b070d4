"""The state that a graph calls for, whatever the budget."""

import torch
from torch import fx

from sh_compile.layout import Needs, Store, dtype_name
from sh_compile.ops.attention import attention
from ..ir import graphs
from ..ir.nodes import dtype, site_form, sizes, source
from .provenance import Provenance


def find_needs(gm: fx.GraphModule) -> Needs:
    """Of an understood graph. Sites that read the same keys and values share a store."""
    sites = graphs.find(gm, attention)
    pairs = list(dict.fromkeys((source(site, 1), source(site, 2)) for site in sites))
    provenance, counted, stores = Provenance(gm), torch.empty(0, dtype=torch.int64), []
    for k, v in pairs:
        readers = [site_form(site) for site in sites if site.args[1:] == (k, v)]
        windows, spans = [form.window for form in readers], {form.span for form in readers}
        # A full cache would hold each distinct number once, however often we do.
        numbers = torch.cat([provenance.of_token(x).flatten() for x in (k, v)]).unique()
        numbers = numbers[~torch.isin(numbers, counted)]
        counted = torch.cat([counted, numbers])
        kind = min(dtype(k), dtype(v), key=lambda t: t.itemsize)
        stores.append(
            Store(
                heads=sizes(k)[1].fixed,
                key_width=sizes(k)[2].fixed,
                value_width=0 if v is k else sizes(v)[2].fixed,
                dtype=dtype_name(kind),
                window=None if None in windows else max(filter(None, windows)),
                span=spans.pop() if len(spans) == 1 else None,
                token_bytes=len(numbers) * kind.itemsize,
            )
        )
    numbers_of = tuple(pairs.index((source(site, 1), source(site, 2))) for site in sites)
    return Needs(numbers_of, tuple(stores), recurrent=())
