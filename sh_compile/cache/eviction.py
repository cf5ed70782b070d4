"""Freeing slots: the second graph, which has no weights and runs only on rows that are due."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import quantize
from ..ops.attention import precise, visible
from ..policies.base import Policy, Slots, Update, take
from .layout import Group, Layout, Store


@dataclass(frozen=True)
class Eviction:
    """Frees the last ``chunk`` slots of one row of a group. Equal groups get equal evictions."""

    store: Store
    fields: tuple[str, ...]
    heads: int
    slots: int
    chunk: int
    kv_bits: int | None
    first: bool  # at a row's first eviction, all slots are fresh

    @classmethod
    def of(cls, layout: Layout, group: Group, first: bool) -> Eviction:
        fields = tuple(t.field for t in group.tensors)
        store = layout.stores[group.store]
        return cls(
            store, fields, len(group.heads), group.slots, layout.chunk, layout.kv_bits, first
        )

    def __call__(self, policy: Policy, seen: Tensor, *tensors: Tensor) -> list[Tensor]:
        """``seen`` [1] and the group's tensors for one row, [heads, slots, ...] -> new tensors."""
        state = dict(zip(self.fields, tensors, strict=True))
        slots = self._open(policy, seen, state)
        slots = replace(slots, notes=slots.notes | policy.survey(slots))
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
        # Stable, because slots are in order of age and ties must fall alike on every back end.
        dropped = importance.argsort(dim=1, stable=True)[:, : self.chunk]

        # Each slot of the result is looked up among the old slots, a cleared one, and the updated
        # ones. So codes that no merge touches are copied, and never rounded a second time.
        parts = {name: [x, x.new_zeros(x.shape[0], 1, *x.shape[2:])] for name, x in state.items()}
        numbers = functools.partial(torch.arange, device=dropped.device)
        sources = numbers(self.slots).expand(self.heads, -1)
        if (update := policy.absorb(slots, dropped)) is not None:
            for name, new in self._close(update, state).items():
                parts[name].append(new)
            updated = (self.slots + 1 + numbers(self.chunk)).expand(self.heads, -1)
            sources = sources.scatter(1, update.slots, updated)
        sources = _close_ranks(sources, dropped, filler=self.slots)
        state = {name: take(torch.cat(pieces, 1), sources) for name, pieces in parts.items()}
        coming = (seen + numbers(self.chunk)).int().expand(self.heads, -1)
        state["positions"] = torch.cat([state["positions"][:, : -self.chunk], coming], 1)
        if "tally" in state:
            state["tally"] = policy.next_tally(state["tally"])
        return list(state.values())

    def _open(self, policy: Policy, seen: Tensor, state: dict[str, Tensor]) -> Slots:
        dtype = precise(getattr(torch, self.store.dtype))

        def vectors(name: str) -> Tensor:
            if self.kv_bits is None:
                return state[f"{name}s"].to(dtype)
            return quantize.decode(state[f"{name}s"], state[f"{name}_scales"], self.kv_bits, dtype)

        keys, positions = vectors("key"), state["positions"].long()
        window, span = self.store.window, self.store.span
        return Slots(
            keys=keys,
            values=vectors("value") if "values" in state else keys,
            positions=positions,
            tally=state.get("tally", keys[..., :0]),
            notes={name: state[name] for name in policy.notes},
            expired=None if window is None else ~visible(seen, positions, window, span),
            seen=seen,
            chunk=self.chunk,
            fresh=self.slots if self.first else self.chunk,
        )

    def _close(self, update: Update, state: dict[str, Tensor]) -> dict[str, Tensor]:
        new = {"tally": update.tally, **update.notes}
        for name, vectors in (("key", update.keys), ("value", update.values)):
            if self.kv_bits is None:
                new[f"{name}s"] = vectors
            else:
                new[f"{name}s"], new[f"{name}_scales"] = quantize.encode(vectors, self.kv_bits)
        return {
            n: new[n].to(x.dtype) if n in new else take(x, update.slots) for n, x in state.items()
        }


def _close_ranks(x: Tensor, dropped: Tensor, filler: int) -> Tensor:
    """``x`` [H, S] without the entries at ``dropped`` [H, n], and with n fillers at its end."""
    places = torch.ones_like(x).scatter(1, dropped, 0).cumsum(1) - 1
    places, x = places.scatter(1, dropped, x.shape[1] - 1), x.scatter(1, dropped, filler)
    return torch.full_like(x, filler).scatter(1, places, x)


class Job(NamedTuple):
    eviction: Eviction
    seen: int
    tensors: Sequence[Tensor]  # of one row, to be updated in place
