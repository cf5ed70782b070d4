"""Describe each attention site for the report that ``sh-compile inspect`` prints.

A *site* is one attention operation in the graph, usually one for each layer. A *store* is the
cached keys and values that one or more sites read. A *canonical graph* runs one whole sequence, and
has an ``attention`` node for each attention operation.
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
    learning = set(map(origin, graphs.find(gm, score_learned_keys)))
    for number, site in enumerate(graphs.find(gm, attention)):
        index = layout.sites[number]
        store = layout.stores[index]
        groups = layout.groups_of(index)
        first = layout.sites.index(index)
        # A site's second result is the log-sum-exp of its scores. Only sinks and learned keys,
        # which share the softmax with the tokens' keys, need it.
        uses_normalizer = any(result_number(user) == 1 for user in site.users)
        notes = {
            f"reads the slots of site {first}": first < number,
            "stores the latent": not store.value_width,
            "sets outlying channels apart": store.outliers is not None,
            "exact at any length": all(group.ring for group in groups),
            "learned keys" if origin(site) in learning else "sinks": uses_normalizer,
        }
        reports.append(
            SiteReport(
                module=graphs.module_path(site),
                heads=sizes(source(site))[1].fixed,
                kv_heads=store.heads,
                mask=_mask_kind(site_form(site)),
                slots=tuple(layout.slots[index]),
                notes=tuple(note for note, applies in notes.items() if applies),
            )
        )
    return tuple(reports)


def describe_lowerings(gm: fx.GraphModule, layout: Layout) -> Iterator[str]:
    """Say, for each site of a graph with a cache, whether a kernel runs it, or else why not."""
    nodes = iter(graphs.find(gm, BUDGETED_ATTENTION))
    kernel = KERNEL_NAMES[facts(gm).device.type]
    for store in layout.sites:
        # A site has one node for each group of heads with the same budget.
        found = [kernel_obstacle(next(nodes), layout) for _ in layout.groups_of(store)]
        lowerings = [f"ATen, for {obstacle}" if obstacle else kernel for obstacle in found]
        yield "; ".join(dict.fromkeys(lowerings))


def _mask_kind(form: SiteForm) -> str:
    """Name a site's mask and what it does to the scores, as in "window 128, soft cap"."""
    kinds = [f"chunked {form.span}"] if form.span else []
    if form.window not in (None, form.span):
        kinds.append(f"window {form.window}")
    if form.selected:
        kinds.append(f"indexer {form.selected}")
    kinds = kinds or ["causal"]
    parts = list(walk(parse(form.score)))
    if any(isinstance(part, Apply) and part.op == "tanh" for part in parts):
        kinds.append("soft cap")
    elif parts != [SCORE] and QUERY not in parts and KEY not in parts:
        kinds.append("score function")
    if QUERY in parts or KEY in parts:
        kinds.append("position bias")
    return ", ".join(kinds)
