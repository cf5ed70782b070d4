"""The eviction graph, which frees cache slots. It has no weights, and runs on rows that are full.

A *store* is the keys and values that one or more attention layers read, and a *group* is those
heads of a store that have the same budget of slots. A *ring* is a group that overwrites its oldest
slot, and needs no eviction.

A *slot* holds one token's key and value in one KV head. An eviction frees a *chunk* of slots. A
slot's *tally* sums the queries' votes for it, and a *note* is a further number that the policy
keeps for it.
"""

import functools
import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..layout import SCALES, Layout, Role, Store
from ..ops import outliers
from ..ops.attention import precise, visible
from ..ops.evicting import decode_slots, encode_slots
from .base import Policy, Slots, Update, reserved, take


@dataclass(frozen=True)
class Eviction:
    """Frees ``chunk`` slots in one row of a group, and moves the others up, so the last are free.

    Groups of the same form get evictions that compare equal.
    """

    store: Store
    fields: tuple[Role | str, ...]  # of the group's tensors: the role, or a note's name
    heads: int
    slots: int
    chunk: int
    kv_bits: int | None
    first: bool  # at a row's first eviction, all slots are fresh
    channels: tuple[tuple[int, ...], ...] = ()  # of the heads' outliers
    basis: Tensor | None = field(default=None, compare=False)  # their directions

    def __call__(
        self, policy: Policy, position: Tensor, reserved_count: Tensor, *tensors: Tensor
    ) -> list[Tensor]:
        """Take one row's state tensors [heads, slots, ...], and return them after the eviction.

        ``position`` [1] is that of the next token. The first ``reserved_count`` [1] slots stay.
        """
        state = dict(zip(self.fields, tensors, strict=True))
        slots = replace(self._decode(policy, position, state), held=reserved_count)
        stays = reserved(slots)
        notes = policy.survey(slots)
        if Role.BIAS in notes:
            notes[Role.BIAS] = torch.where(stays, state[Role.BIAS], notes[Role.BIAS])
        slots = replace(slots, notes=slots.notes | notes)
        state |= slots.notes

        importance = policy.importance(slots)
        if importance.shape != slots.positions.shape:
            raise ValueError(
                f"{policy.describe()}.importance must return the shape [heads, slots] = "
                f"{list(slots.positions.shape)}, not {list(importance.shape)}"
            )
        importance = importance.to(slots.keys.dtype)
        if slots.expired is not None:
            importance = torch.where(slots.expired, -math.inf, importance)
        most = torch.finfo(torch.float32).max  # a slot that the policy spares may still have to go
        importance = torch.where(importance < most, importance, most)
        dropped = _lowest(torch.where(stays, math.inf, importance), self.chunk)

        # Each slot of the result is looked up among the old slots, a cleared one, and the updated
        # ones. So a slot that no merge touches is copied, and never quantized a second time.
        parts = {name: [x, x.new_zeros(x.shape[0], 1, *x.shape[2:])] for name, x in state.items()}
        numbers = functools.partial(torch.arange, device=dropped.device)
        sources = numbers(self.slots).expand(self.heads, -1)
        update = policy.absorb(slots, dropped)
        if update is not None:
            for name, new in self._encode(update, state).items():
                parts[name].append(new)
            updated = (self.slots + 1 + numbers(self.chunk)).expand(self.heads, -1)
            sources = torch.where(stays, sources, sources.scatter(1, update.slots, updated))
        sources = _without(sources, dropped, filler=self.slots)
        state = {name: take(torch.cat(pieces, 1), sources) for name, pieces in parts.items()}
        coming = (position + numbers(self.chunk)).int().expand(self.heads, -1)
        state[Role.POSITIONS] = torch.cat([state[Role.POSITIONS][:, : -self.chunk], coming], 1)
        if Role.TALLY in state:
            state[Role.TALLY] = policy.next_tally(state[Role.TALLY])
        return list(state.values())

    def _decode(self, policy: Policy, position: Tensor, state: dict[str, Tensor]) -> Slots:
        dtype = precise(getattr(torch, self.store.dtype))

        def vectors(role: Role) -> Tensor:
            if self.kv_bits is None:
                return state[role].to(dtype)
            return decode_slots(state[role], state[SCALES[role]], self.kv_bits, dtype)

        keys = vectors(Role.KEYS)
        positions = state[Role.POSITIONS].long()
        if self.basis is not None:
            keys = keys + state[Role.KEY_OUTLIERS] @ self.basis.to(keys)
        window = self.store.window
        span = self.store.span
        return Slots(
            keys=keys,
            values=vectors(Role.VALUES) if Role.VALUES in state else keys,
            positions=positions,
            tally=state.get(Role.TALLY, keys[..., :0]),
            notes={name: state[name] for name in policy.notes},
            expired=None if window is None else ~visible(position, positions, window, span),
            seen=position,
            chunk=self.chunk,
            fresh=self.slots if self.first else self.chunk,
        )

    def _encode(self, update: Update, state: dict[str, Tensor]) -> dict[str, Tensor]:
        new = {Role.TALLY: update.tally, **update.notes}
        for role, vectors in ((Role.KEYS, update.keys), (Role.VALUES, update.values)):
            if self.kv_bits is None:
                new[role] = vectors
            elif role is Role.KEYS and self.basis is not None:
                basis = self.basis.to(vectors)
                packed, scales = encode_slots(outliers.without(vectors, basis), self.kv_bits)
                new[role] = packed
                new[SCALES[role]] = scales
                new[Role.KEY_OUTLIERS] = outliers.missing(
                    vectors, packed=packed, scales=scales, basis=basis, bits=self.kv_bits
                )
            else:
                new[role], new[SCALES[role]] = encode_slots(vectors, self.kv_bits)
        unchanged = {n: take(x, update.slots) for n, x in state.items() if n not in new}
        return unchanged | {n: new[n].to(x.dtype) for n, x in state.items() if n in new}


def eviction_kinds(layout: Layout) -> dict[tuple[int, bool], Eviction]:
    """Map a group's number, and whether a row evicts for the first time, to the eviction."""
    kinds = {}
    for number, group in enumerate(layout.groups):
        if group.ring:
            continue
        store = layout.stores[group.store]
        channels = store.outliers_of(group.heads) if Role.KEY_OUTLIERS in group else ()
        basis = outliers.basis_of(channels, store.key_width) if channels else None
        for first in (True, False):
            kinds[number, first] = Eviction(
                store=store,
                fields=tuple(tensor.key for tensor in group.tensors),
                heads=len(group.heads),
                slots=group.slots,
                chunk=layout.chunk,
                kv_bits=layout.kv_bits,
                first=first,
                channels=channels,
                basis=basis,
            )
    return kinds


def _lowest(x: Tensor, count: int) -> Tensor:
    """Find where the ``count`` lowest of ``x`` [H, S] are, in order. Among equals, take the first.

    Only the values of a top-k are used, since ONNX Runtime's on CUDA takes ties in any order.
    """
    threshold = x.topk(count, dim=1, largest=False).values[:, -1:]
    below = (x < threshold).long()
    tied = (x == threshold).long()
    chosen = below + tied * (tied.cumsum(1) <= count - below.sum(1, keepdim=True)).long()
    places = torch.where(chosen > 0, chosen.cumsum(1) - 1, count)  # the others go to a spare place
    numbers = torch.arange(x.shape[1], device=x.device).expand_as(places)
    return torch.zeros_like(places[:, : count + 1]).scatter(1, places, numbers)[:, :count]


def _without(x: Tensor, dropped: Tensor, filler: int) -> Tensor:
    """Remove the entries at ``dropped`` [H, n] from ``x`` [H, S], and append n fillers."""
    places = torch.ones_like(x).scatter(1, dropped, 0).cumsum(1) - 1
    places = places.scatter(1, dropped, x.shape[1] - 1)
    x = x.scatter(1, dropped, filler)
    return torch.full_like(x, filler).scatter(1, places, x)
