"""Say, for the report, what was found at each site."""

from __future__ import annotations

from typing import Any

from torch import fx

from sh_compile.cache.layout import Layout
from sh_compile.ops.attention import attention
from sh_compile.ops.formula import KEY, QUERY, SCORE, Call, parse, walk
from sh_compile.report import SiteReport

from . import graphs
from .graphs import sizes, source


def describe_sites(gm: fx.GraphModule, layout: Layout) -> tuple[SiteReport, ...]:
    reports = []
    for number, site in enumerate(graphs.find(gm, attention)):
        index = layout.sites[number]
        store, groups = layout.stores[index], [g for g in layout.groups if g.store == index]
        notes = {
            f"reads the slots of site {layout.sites.index(index)}": layout.sites.index(index)
            < number,
            "stores the latent": not store.value_width,
            "exact at any length": all(group.ring for group in groups),
            "sinks": any(user.args[1] == 1 for user in site.users),
        }
        reports.append(
            SiteReport(
                module=graphs.module_path(site),
                heads=sizes(source(site))[1].fixed,
                kv_heads=store.heads,
                mask=_mask_kind(dict(site.kwargs)),
                slots=tuple(layout.slots[index]),
                notes=tuple(note for note, applies in notes.items() if applies),
            )
        )
    return tuple(reports)


def _mask_kind(form: dict[str, Any]) -> str:
    kinds = [f"chunked {form['span']}"] if form["span"] else []
    if form["window"] not in (None, form["span"]):
        kinds.append(f"window {form['window']}")
    kinds = kinds or ["causal"]
    parts = list(walk(parse(form["score"])))
    if any(isinstance(part, Call) and part.op == "tanh" for part in parts):
        kinds.append("soft cap")
    elif parts != [SCORE] and QUERY not in parts and KEY not in parts:
        kinds.append("score function")
    if QUERY in parts or KEY in parts:
        kinds.append("position bias")
    return ", ".join(kinds)
