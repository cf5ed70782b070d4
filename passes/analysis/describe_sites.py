"""Describe each attention site for the report that ``sh-compile inspect`` prints.

A *site* is one attention operation in the graph, usually one for each layer. A *store* is the
cached keys and values that one or more sites read. A *canonical graph* runs one whole sequence, and
has an ``attention`` node for each attention operation. A *slot* holds one token's key and value in
one KV head. The *layout* says which store each site reads, and how many slots each head has. A
*group* is the heads of a store that have equally many.
"""

from collections.abc import Iterator

from torch import fx

from sh_compile.layout import Layout
from sh_compile.ops.attention import BUDGETED_ATTENTION, attention, score_learned_keys
from sh_compile.ops.formula import KEY, QUERY, SCORE, Apply, parse, walk
from sh_compile.report import SiteReport
from ..ir import facts, graphs, origin
from ..ir.nodes import SiteForm, result_number, site_form, sizes, source
from .kernels import KERNEL_NAMES, kernel_obstacle


def describe_sites(gm: fx.GraphModule, layout: Layout) -> tuple[SiteReport, ...]:
    """Describe the heads, mask and slots of each site of a canonical graph."""
    reports = []
    # The nodes that score a site's learned keys, as in prefix tuning, have that site's origin.
    with_learned_keys = {origin(node) for node in graphs.find(gm, score_learned_keys)}
    for number, site in enumerate(graphs.find(gm, attention)):
        store_number = layout.sites[number]
        notes = _cache_notes(layout, number)
        # A site's second result is the log-sum-exp of its scores. Only attention sinks and learned
        # keys, which share the softmax with the tokens' keys, need it.
        if any(result_number(user) == 1 for user in site.users):
            notes.append("learned keys" if origin(site) in with_learned_keys else "sinks")
        queries = source(site)  # [tokens, heads, width]
        reports.append(
            SiteReport(
                module=graphs.module_path(site),
                heads=sizes(queries)[1].fixed,
                kv_heads=layout.stores[store_number].heads,
                mask=_mask_kind(site_form(site)),
                slots=tuple(layout.slots[store_number]),
                notes=tuple(notes),
            )
        )
    return tuple(reports)


def _cache_notes(layout: Layout, site_number: int) -> list[str]:
    """Say what is unusual about the store that a site reads."""
    store_number = layout.sites[site_number]
    store = layout.stores[store_number]
    first_reader = layout.sites.index(store_number)
    notes = []
    if first_reader < site_number:
        notes.append(f"reads the slots of site {first_reader}")
    if store.value_width == 0:  # in latent attention (MLA), the keys serve as values too
        notes.append("stores the latent")
    if store.outliers is not None:  # key channels that are too large to quantize with the rest
        notes.append("sets outlying channels apart")
    # A ring has room for the whole sliding window, so it loses nothing.
    if all(group.ring for group in layout.groups_of(store_number)):
        notes.append("exact at any length")
    return notes


def describe_lowerings(gm: fx.GraphModule, layout: Layout) -> Iterator[str]:
    """Say, for each site of a graph with a cache, which fused kernel runs it, or why ATen does."""
    nodes = iter(graphs.find(gm, BUDGETED_ATTENTION))
    kernel = KERNEL_NAMES[facts(gm).device.type]
    for store in layout.sites:
        # A site has one node for each group of its store's heads.
        found = [kernel_obstacle(next(nodes), layout) for _ in layout.groups_of(store)]
        lowerings = [f"ATen, for {obstacle}" if obstacle else kernel for obstacle in found]
        yield "; ".join(dict.fromkeys(lowerings))


def _mask_kind(form: SiteForm) -> str:
    """Name a site's mask and what it does to the scores, as in "window 128, soft cap"."""
    kinds = []
    if form.span:  # the chunk length of chunked attention
        kinds.append(f"chunked {form.span}")
    if form.window is not None and form.window != form.span:  # chunks imply a window that long
        kinds.append(f"window {form.window}")
    if form.selected:  # the number of keys that the indexer of sparse attention picks
        kinds.append(f"indexer {form.selected}")
    if not kinds:
        kinds.append("causal")

    # The formula's leaves are the raw SCORE, and the positions QUERY and KEY.
    parts = list(walk(parse(form.score)))
    changes_scores = parts != [SCORE]
    reads_positions = QUERY in parts or KEY in parts
    if any(isinstance(part, Apply) and part.op == "tanh" for part in parts):
        kinds.append("soft cap")
    elif changes_scores and not reads_positions:
        kinds.append("score function")
    if reads_positions:
        kinds.append("position bias")
    return ", ".join(kinds)
