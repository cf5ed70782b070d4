"""Writes a step's keys and values into the cache slots of one group, for ``insert_cache``.

A *slot* is the place of one key and value in a head, and a *group* is the heads of a layer that
have the same *budget* of slots. A *ring* is a group whose sliding window fits its budget, so that a
token overwrites the oldest slot. A *site* is one attention in the graph.
"""

import operator
from dataclasses import dataclass

from torch.fx import Node

from sh_compile.layout import SCALES, Group, Layout, Role
from sh_compile.ops import outliers, quantize, residuals, selection, slots
from ..ir import Emitter, steps
from ..ir.nodes import site_form, site_index
from .step_nodes import StepNodes


@dataclass(frozen=True)
class Written:
    """What the sites that read a group attend to."""

    runs: dict[Role, list[Node]]  # of slots; a ring's second run is what the step displaced
    positions: Node
    residuals: Node | None
    index_keys: Node | None = None


def write_group(
    emit: Emitter, step: StepNodes, group: Group, *, new: dict[Role, Node], site: Node
) -> Written:
    """Add the writes of ``new``, the site's keys and values [tokens, the group's heads, width]."""
    given = step.inputs
    keys = step.state(group[Role.KEYS])
    chunk = group.slots if group.ring else step.layout.chunk
    same_shape = group.slots, chunk, len(group.heads)
    index = step.per_budget(
        emit, slots.slot_index, step.real, given.seen, keys, chunk, key=same_shape
    )
    errors = None
    runs = {}
    if Role.KEY_OUTLIERS in group:
        contents, exact_keys = _encode_apart(emit, step, group, new)
    else:
        contents = _encode(emit, step.layout, group, new)
        exact_keys = new[Role.KEYS]
    if group.residuals is not None:
        state = step.state(group.residuals)
        packed = contents[Role.KEYS]
        scales = contents[Role.KEY_SCALES]
        errors = emit(residuals.extend_residuals, state, exact_keys, packed, scales, step.real)
        steps.update(step.gm, state, emit(residuals.newest_residuals, errors, given.count))
    for role, x in contents.items():
        state = step.state(group[role])
        old = emit(slots.read_slots, state, index)
        written = emit(slots.write_slots, state, index, emit(slots.entries, x, old, step.real))
        steps.update(step.gm, state, written)
        runs[role] = [written, emit(slots.as_slots, old, step.real)] if group.ring else [written]
    if not group.ring:
        index_keys = (
            _write_index_keys(emit, step, group, site) if Role.INDEX_KEYS in group else None
        )
        return Written(runs, step.state(group[Role.POSITIONS]), errors, index_keys)
    positions = step.once(
        slots.ring_positions,
        step.real,
        given.seen,
        given.start,
        given.count,
        keys,
        group.slots,
        key=group.slots,
    )
    return Written(runs, positions, errors)


def _write_index_keys(emit: Emitter, step: StepNodes, group: Group, site: Node) -> Node:
    state = step.state(group[Role.INDEX_KEYS])
    _, new, _ = site_index(site)
    written = emit(
        selection.write_index_keys,
        state,
        new,
        positions=step.state(group[Role.POSITIONS]),
        start=step.inputs.start,
        count=step.inputs.count,
        run=site_form(site).run,
    )
    steps.update(step.gm, state, written)
    return written


def _encode(emit: Emitter, layout: Layout, group: Group, new: dict[Role, Node]) -> dict[Role, Node]:
    """Return what to write into each tensor. Keys and values of one width are quantized at once."""
    if layout.kv_bits is None:
        return new
    store = layout.stores[group.store]
    contents = {}
    batches = [list(new)] if store.key_width == store.value_width else [[role] for role in new]
    for roles in batches:
        encoded = emit(quantize.encode_together, [new[role] for role in roles], layout.kv_bits)
        for number, role in enumerate([*roles, *(SCALES[role] for role in roles)]):
            contents[role] = emit(operator.getitem, encoded, number)
    return contents


def _encode_apart(
    emit: Emitter, step: StepNodes, group: Group, new: dict[Role, Node]
) -> tuple[dict[Role, Node], Node]:
    """Quantize keys that have outliers. Also return the keys that the integers alone stand for."""
    keys = new[Role.KEYS]
    basis = step.basis(group)
    rest = emit(outliers.rest_by_token, keys, basis)
    contents = _encode(emit, step.layout, group, new | {Role.KEYS: rest})
    apart = emit(
        outliers.apart_by_token,
        keys,
        packed=contents[Role.KEYS],
        scales=contents[Role.KEY_SCALES],
        basis=basis,
        bits=step.layout.kv_bits,
    )
    contents[Role.KEY_OUTLIERS] = emit(operator.getitem, apart, 0)
    return contents, emit(operator.getitem, apart, 1)
