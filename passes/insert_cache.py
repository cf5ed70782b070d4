"""Give each attention site a cache of fixed size.

    attention(q, k, v)     ->     keys = write_slots(keys, index, k); values = ...
                                  budgeted_attention(q, positions, [keys], [values], ...)

A site whose heads have different budgets gets one such node for each group of heads. Sites that
share their keys and values share their slots, which the first of them writes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from sh_compile.cache.layout import Group, Layout, Needs, Store, dtype_name
from sh_compile.ops import quantize, residuals, slots
from sh_compile.ops.attention import BUDGETED_ATTENTION, attention, precise, slot_mask
from sh_compile.ops.formula import parse, select_heads

from . import graphs, steps
from .graphs import Emitter, aten, dtype, sizes, source
from .provenance import Provenance


def find_needs(gm: fx.GraphModule) -> Needs:
    """The stores that a graph's sites call for."""
    sites = graphs.find(gm, attention)
    pairs = list(dict.fromkeys((source(site, 1), source(site, 2)) for site in sites))
    provenance, counted, stores = Provenance(gm), torch.empty(0, dtype=torch.int64), []
    for k, v in pairs:
        readers = [site.kwargs for site in sites if site.args[1:] == (k, v)]
        windows, spans = ({reader[name] for reader in readers} for name in ("window", "span"))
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
                window=None if None in windows else max(windows),  # type: ignore[arg-type, type-var]
                span=spans.pop() if len(spans) == 1 else None,  # type: ignore[arg-type]
                token_bytes=len(numbers) * kind.itemsize,
            )
        )
    numbers_of = tuple(pairs.index((source(site, 1), source(site, 2))) for site in sites)
    return Needs(numbers_of, tuple(stores), carried=())


def insert_cache(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    inserter = _Inserter(gm, layout)
    for site, store in zip(graphs.find(gm, attention), layout.sites, strict=True):
        with graphs.before(gm, site) as emit:
            inserter.replace(emit, site, store)
    steps.order_inputs(gm, [t.name for t in layout.tensors])
    return graphs.finish(gm)


class _Inserter:
    def __init__(self, gm: fx.GraphModule, layout: Layout) -> None:
        gm.meta.pop("fake_mode", None)  # from here on, nodes have sizes that capture did not know
        self.gm, self.layout = gm, layout
        self.state = {
            t.name: graphs.add_input(gm, t.name) for g in layout.groups for t in g.tensors
        }
        self.real, self.positions = steps.real_and_positions(gm)
        self.body = self.positions.next
        self.seen, self.count = graphs.placeholder(gm, "seen"), graphs.placeholder(gm, "count")
        self.written: dict[Group, dict[str, list[Node]]] = {}
        self.common: dict[object, Node] = {}

    def replace(self, emit: Emitter, site: Node, store: int) -> None:
        q, groups = source(site), [g for g in self.layout.groups if g.store == store]
        heads = sizes(q)[1].fixed
        per_kv_head = heads // self.layout.stores[store].heads
        shares = [
            [h * per_kv_head + i for h in g.heads for i in range(per_kv_head)] for g in groups
        ]
        q, new = self._rotate(emit, q, sizes(q)[2].fixed), self._new(emit, site, groups[0])
        wanted = sorted(set(map(graphs.result_number, site.users)))
        parts = []
        for group, share in zip(groups, shares, strict=True):
            mine, query, own = Emitter(self.gm, module=site.meta["module"], group=group), q, new
            if len(groups) > 1:
                query = self._heads(mine, q, share)
                own = {name: self._heads(mine, x, group.heads) for name, x in new.items()}
            node = self._attend(mine, site, group, share, query, own, normalizer=1 in wanted)
            parts.append({i: mine(operator.getitem, node, 2 * i) for i in wanted})
        order = [head for share in shares for head in share]
        for user in list(site.users):
            result, *others = (part[graphs.result_number(user)] for part in parts)
            if others:
                join = Emitter(self.gm, module=site.meta["module"], uncompiled=True)
                result = join(aten.cat.default, [result, *others], 1)
                if order != sorted(order):
                    result = self._heads(join, result, sorted(range(heads), key=order.__getitem__))
            if user.args[1] == 0:
                result = self._rotate(emit, result, sizes(user)[2].fixed, dtype(user))
            user.replace_all_uses_with(result)

    def _heads(self, emit: Emitter, x: Node, heads: Sequence[int]) -> Node:
        """The heads are named by data, so that groups of equal size run the same code."""
        index = self._once(("heads", *heads), lambda e: e.constant("heads", torch.tensor(heads)))
        return emit(aten.index_select.default, x, 1, index)

    def _by_budget(self, emit: Emitter, key: object, make: Callable[[Emitter], Node]) -> Node:
        """Made once, unless there are many budgets, for each of which it would be compiled."""
        return self._once(key, make) if len(self.layout.budgets) <= 1 else make(emit)

    def _once(self, key: object, make: Callable[[Emitter], Node]) -> Node:
        """A node that many sites need, made once at the top of the graph."""
        if key not in self.common:
            with self.gm.graph.inserting_before(self.body):
                self.common[key] = make(Emitter(self.gm))
        return self.common[key]

    def _rotate(self, emit: Emitter, x: Node, width: int, kind: torch.dtype | None = None) -> Node:
        """Into or out of the basis in which a quantised cache is stored."""
        if self.layout.kv_bits is None:
            return x
        kind = kind or precise(dtype(x))
        matrix = self._once(
            (width, kind), lambda e: e.constant("rotation", quantize.rotation(width).to(kind))
        )
        return emit(quantize.rotate, x, matrix)

    def _new(self, emit: Emitter, site: Node, group: Group) -> dict[str, Node]:
        """The step's keys and values, unless an earlier site has written them."""
        return {
            name: self._rotate(emit, x, sizes(x)[2].fixed, precise(dtype(x)))
            for name, x in {"key": source(site, 1), "value": source(site, 2)}.items()
            if group not in self.written and any(t.field == f"{name}s" for t in group.tensors)
        }

    def _encode(self, emit: Emitter, group: Group, new: dict[str, Node]) -> dict[str, Node]:
        """What to write into each field. Keys and values of one width are encoded in one go."""
        if (bits := self.layout.kv_bits) is None:
            return {f"{name}s": x for name, x in new.items()}
        store, contents = self.layout.stores[group.store], dict[str, Node]()
        for names in [list(new)] if store.key_width == store.value_width else [[n] for n in new]:
            encoded = emit(quantize.encode_together, [new[name] for name in names], bits)
            fields = [f"{name}{suffix}" for suffix in ("s", "_scales") for name in names]
            contents |= {
                field: emit(operator.getitem, encoded, i) for i, field in enumerate(fields)
            }
        return contents

    def _write(self, emit: Emitter, group: Group, new: dict[str, Node]) -> dict[str, list[Node]]:
        """Write a step into a group, and return the runs of slots to attend to, by field."""
        keys, chunk = (
            self.state[group.name("keys")],
            group.slots if group.ring else self.layout.chunk,
        )
        index = self._by_budget(
            emit,
            ("index", group.slots, chunk, len(group.heads)),
            lambda e: e(slots.slot_index, self.real, self.seen, keys, chunk),
        )
        contents, runs = self._encode(emit, group, new), {}
        if (kept := self.layout.residuals(group)) is not None:
            state = graphs.add_input(self.gm, kept.name)
            rounded = new["key"], contents["keys"], contents["key_scales"]
            errors = emit(residuals.extend_residuals, state, *rounded, self.real)
            steps.update(self.gm, state, emit(residuals.newest_residuals, errors, self.count))
            runs["residuals"] = [errors]
        for field, x in contents.items():
            state = self.state[group.name(field)]
            old = emit(slots.read_slots, state, index)
            written = emit(slots.write_slots, state, index, emit(slots.entries, x, old, self.real))
            steps.update(self.gm, state, written)
            runs[field] = (
                [written, emit(slots.as_slots, old, self.real)] if group.ring else [written]
            )
        return runs

    def _attend(
        self,
        emit: Emitter,
        site: Node,
        group: Group,
        heads: list[int],
        query: Node,
        new: dict[str, Node],
        normalizer: bool,
    ) -> Node:
        if group not in self.written:
            self.written[group] = self._write(emit, group, new)
        runs, form = self.written[group], dict[str, Any](site.kwargs)
        fields = {t.field: self.state[t.name] for t in group.tensors}
        if group.ring:
            ring = (self.real, self.seen, self.count, fields["keys"], group.slots)
            fields["positions"] = self._once(group.slots, lambda e: e(slots.ring_positions, *ring))
        return emit(
            BUDGETED_ATTENTION,
            query,
            self.positions,
            runs["keys"],
            runs.get("values", runs["keys"]),
            runs.get("key_scales", []),
            runs.get("value_scales", runs.get("key_scales", [])),
            runs["residuals"][0] if "residuals" in runs else None,
            fields["positions"],
            self._mask(emit, group, fields["positions"], form["window"], form["span"]),
            fields.get("bias"),
            form["tables"],
            repr(select_heads(parse(form["score"]), heads)),
            form["scale"],
            self.layout.kv_bits,
            normalizer,
        )

    def _mask(
        self, emit: Emitter, group: Group, held: Node, window: int | None, span: int | None
    ) -> Node:
        """Shared by sites, unless it depends on which tokens a head has kept."""
        if not group.ring and (window or span):
            return emit(slot_mask, self.positions, held, window, span)

        def make(emit: Emitter) -> Node:
            row = (self.seen, self.state[group.name("keys")], self.layout.chunk)
            keys = held if group.ring else emit(slots.gapless_positions, *row)
            return emit(slot_mask, self.positions, keys, window, span)

        return self._by_budget(emit, ("mask", group.slots, window, span), make)
