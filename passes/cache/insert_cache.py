"""Give each attention site a cache of fixed size.

    attention(q, k, v)     ->     keys = write_slots(keys, index, k); values = ...
                                  budgeted_attention(query=q, keys=[keys], values=[values], ...)

A *site* is one attention in the graph, a *slot* is the place of one key and value in a head, and a
*group* is a site's heads that have the same number of slots. Each group gets one
``budgeted_attention``. Sites that share their keys and values share their slots, which the first
site writes. In learned sparse attention, the indexer's keys get slots too, and the indexer's
selection narrows the mask. ``write_group.py`` explains rings.
"""

import operator
from dataclasses import replace

from torch import fx
from torch.fx import Node

from sh_compile.layout import Group, Layout, Role
from sh_compile.ops import slots
from sh_compile.ops.attention import BUDGETED_ATTENTION, attention, narrow_mask, slot_mask
from sh_compile.ops.formula import parse, select_heads
from sh_compile.ops.selection import select_slots
from ..ir import Emitter, before, facts, graphs, steps
from ..ir.nodes import SiteForm, aten, result_number, site_form, site_index, sizes, source
from .step_nodes import StepNodes
from .write_group import Written, write_group

OUTPUT, LOG_SUM = 0, 1  # the results of `attention`
RESULTS = {OUTPUT: 0, LOG_SUM: 2}  # and where `budgeted_attention` has them


def insert_cache(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    facts(gm).fake_mode = None  # from here on, nodes have sizes that capture did not know
    steps.add_state(gm, layout.tensors)
    step = StepNodes(gm, layout)
    written = dict[Group, Written]()
    for site, store in zip(graphs.find(gm, attention), layout.sites, strict=True):
        with before(gm, site) as emit:
            _replace_site(emit, step, site, groups=layout.groups_of(store), written=written)
    return graphs.finish(gm)


def _replace_site(
    emit: Emitter,
    step: StepNodes,
    site: Node,
    *,
    groups: list[Group],
    written: dict[Group, Written],
) -> None:
    q, k, v = (source(site, i) for i in range(3))
    query = step.rotate(emit, q, like=q)
    unwritten = {} if groups[0] in written else {Role.KEYS: k, Role.VALUES: v}
    new = {role: step.rotate(emit, x, like=x) for role, x in unwritten.items() if role in groups[0]}
    wanted = sorted(set(map(result_number, site.users)))
    per_kv_head = sizes(q)[1].fixed // sizes(k)[1].fixed

    parts = []
    order = []
    for group in groups:
        in_group = Emitter(step.gm, replace(emit.origin, group=group))
        heads = [kv * per_kv_head + i for kv in group.heads for i in range(per_kv_head)]
        group_query = query
        group_new = new
        if len(groups) > 1:
            group_query = step.select_heads(in_group, query, heads)
            group_new = {
                role: step.select_heads(in_group, x, group.heads) for role, x in new.items()
            }
        if group not in written:
            written[group] = write_group(in_group, step, group, new=group_new, site=site)
        form = site_form(site)
        form = form._replace(score=repr(select_heads(parse(form.score), heads)))
        node = _attend(
            in_group,
            step,
            group,
            written=written[group],
            query=group_query,
            index=site_index(site),
            form=form,
            normalizer=LOG_SUM in wanted,
        )
        parts.append({i: in_group(operator.getitem, node, RESULTS[i]) for i in wanted})
        order += heads

    for user in list(site.users):
        result = _join(emit, step, [part[result_number(user)] for part in parts], order)
        if result_number(user) == OUTPUT:
            result = step.rotate(emit, result, like=user)
        user.replace_all_uses_with(result)


def _attend(
    emit: Emitter,
    step: StepNodes,
    group: Group,
    *,
    written: Written,
    query: Node,
    index: list[Node],
    form: SiteForm,
    normalizer: bool,
) -> Node:
    keys = written.runs[Role.KEYS]
    key_scales = written.runs.get(Role.KEY_SCALES, [])
    outlier_operands = {}
    if runs := written.runs.get(Role.KEY_OUTLIERS):
        joined = emit(aten.cat.default, runs, 2) if runs[1:] else runs[0]
        outlier_operands = {"outliers": joined, "basis": step.basis(group)}
    mask = _mask(emit, step, group, key_positions=written.positions, form=form)
    if written.index_keys is not None:
        queries, _, weights = index
        taken = emit(
            select_slots,
            queries=queries,
            keys=written.index_keys,
            weights=weights,
            query_positions=step.positions,
            key_positions=written.positions,
            selected=form.selected,
            run=form.run,
        )
        mask = emit(narrow_mask, mask, taken)
    return emit(
        BUDGETED_ATTENTION,
        query=query,
        query_positions=step.positions,
        keys=keys,
        values=written.runs.get(Role.VALUES, keys),
        key_scales=key_scales,
        value_scales=written.runs.get(Role.VALUE_SCALES, key_scales),
        residuals=written.residuals,
        key_positions=written.positions,
        mask=mask,
        bias=step.state(group[Role.BIAS]) if Role.BIAS in group else None,
        tables=form.tables,
        score=form.score,
        scale=form.scale,
        bits=step.layout.kv_bits,
        normalizer=normalizer,
        **outlier_operands,
    )


def _mask(
    emit: Emitter, step: StepNodes, group: Group, *, key_positions: Node, form: SiteForm
) -> Node:
    """Add a site's mask. Sites share one, unless it depends on which tokens a head has kept."""
    if not group.ring and (form.window or form.span):
        return emit(slot_mask, step.positions, key_positions, form.window, form.span)
    if not group.ring:
        key_positions = step.per_budget(
            emit,
            slots.gapless_positions,
            step.inputs.seen,
            step.inputs.start,
            step.state(group[Role.KEYS]),
            step.layout.chunk,
            key=group.slots,
        )
    return step.per_budget(emit, slot_mask, step.positions, key_positions, form.window, form.span)


def _join(emit: Emitter, step: StepNodes, parts: list[Node], order: list[int]) -> Node:
    """Join the groups' results, whose heads are ``order``, with the heads back in their places."""
    if len(parts) == 1:
        return parts[0]
    emit = Emitter(step.gm, replace(emit.origin, joins_groups=True))
    joined = emit(aten.cat.default, parts, 1)
    back = sorted(range(len(order)), key=order.__getitem__)
    return joined if order == sorted(order) else step.select_heads(emit, joined, back)
