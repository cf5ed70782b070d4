"""For ``insert_cache``: writing a step's keys and values into the slots of one group."""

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
    emit: Emitter, step: StepNodes, group: Group, new: dict[Role, Node], site: Node
) -> Written:
    """``new`` has the site's keys and values, [tokens, the group's heads, width]."""
    given = step.inputs
    keys = step.state(group[Role.KEYS])
    chunk = group.slots if group.ring else step.layout.chunk
    alike = group.slots, chunk, len(group.heads)
    index = step.per_budget(emit, slots.slot_index, step.real, given.seen, keys, chunk, key=alike)
    errors = None
    runs = {}
    if Role.KEY_OUTLIERS in group:
        contents, unrounded = _encode_apart(emit, step, group, new)
    else:
        contents = _encode(emit, step.layout, group, new)
        unrounded = new[Role.KEYS]
    if group.residuals is not None:
        state = step.state(group.residuals)
        rounded = unrounded, contents[Role.KEYS], contents[Role.KEY_SCALES]
        errors = emit(residuals.extend_residuals, state, *rounded, step.real)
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
    ring = step.real, given.seen, given.start, given.count, keys, group.slots
    return Written(runs, step.once(slots.ring_positions, *ring, key=group.slots), errors)


def _write_index_keys(emit: Emitter, step: StepNodes, group: Group, site: Node) -> Node:
    state = step.state(group[Role.INDEX_KEYS])
    _, new, _ = site_index(site)
    place = step.state(group[Role.POSITIONS]), step.inputs.start, step.inputs.count
    written = emit(selection.write_index_keys, state, new, *place, site_form(site).run)
    steps.update(step.gm, state, written)
    return written


def _encode(emit: Emitter, layout: Layout, group: Group, new: dict[Role, Node]) -> dict[Role, Node]:
    """What to write into each tensor. Keys and values of one width are encoded in one go."""
    if layout.kv_bits is None:
        return new
    store = layout.stores[group.store]
    contents = {}
    for roles in [list(new)] if store.key_width == store.value_width else [[r] for r in new]:
        encoded = emit(quantize.encode_together, [new[role] for role in roles], layout.kv_bits)
        for number, role in enumerate([*roles, *(SCALES[role] for role in roles)]):
            contents[role] = emit(operator.getitem, encoded, number)
    return contents


def _encode_apart(
    emit: Emitter, step: StepNodes, group: Group, new: dict[Role, Node]
) -> tuple[dict[Role, Node], Node]:
    """With outliers. Also returns the keys that the codes alone stand for."""
    keys = new[Role.KEYS]
    basis = step.basis(group)
    rest = emit(outliers.rest_by_token, keys, basis)
    contents = _encode(emit, step.layout, group, new | {Role.KEYS: rest})
    rounded = contents[Role.KEYS], contents[Role.KEY_SCALES], basis, step.layout.kv_bits
    apart = emit(outliers.apart_by_token, keys, *rounded)
    contents[Role.KEY_OUTLIERS] = emit(operator.getitem, apart, 0)
    return contents, emit(operator.getitem, apart, 1)
