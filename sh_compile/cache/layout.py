"""The shape of a model's state, and the schedule on which it is evicted.

A *site* is one attention in the graph. A *store* is the keys and values that one or more sites
read. A *group* is those heads of a store that have the same budget; it owns tensors
[batch, heads, slots, ...], so heads with small budgets really are small.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch

from ..ops import quantize, residuals
from ..ops.attention import precise
from ..policies import Policy


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Store:
    heads: int
    key_width: int
    value_width: int  # 0 if the keys serve as values too, as in latent attention
    dtype: str
    window: int | None  # no reader sees a key this far back, or further
    span: int | None  # no reader sees a key outside its own aligned run of this many positions
    token_bytes: int  # what a token costs in a full cache


@dataclass(frozen=True)
class StateTensor:
    name: str
    shape: tuple[int, ...]  # of one row; (heads, slots, ...) if it belongs to a group
    dtype: str
    initial: str = "zeros"  # or "slot": each slot's own number

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def field(self) -> str:
        return self.name.partition("_")[2]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


@dataclass(frozen=True)
class Group:
    store: int
    heads: tuple[int, ...]
    slots: int
    ring: bool  # a sliding window that fits: the oldest slot is overwritten, and nothing is lost
    tensors: tuple[StateTensor, ...]

    def name(self, field: str) -> str:
        return next(t.name for t in self.tensors if t.field == field)


@dataclass(frozen=True)
class Layout:
    sites: tuple[int, ...]  # the store that each site reads
    stores: tuple[Store, ...]
    groups: tuple[Group, ...]
    carried: tuple[StateTensor, ...]  # state without slots: recurrent layers', then residuals
    chunk: int
    policy: str
    kv_bits: int | None

    @cached_property
    def tensors(self) -> list[StateTensor]:
        """All state, in the order in which a step graph takes and returns it."""
        return [t for group in self.groups for t in group.tensors] + list(self.carried)

    @property
    def recurrent(self) -> list[StateTensor]:
        """The state that the model would have with a full cache too."""
        return [t for t in self.carried if t.field != "residuals"]

    def residuals(self, group: Group) -> StateTensor | None:
        name = group.name("keys").replace("keys", "residuals")
        return next((t for t in self.carried if t.name == name), None)

    @property
    def nbytes(self) -> int:
        """Of one sequence."""
        return sum(t.nbytes for t in self.tensors)

    @cached_property
    def budgets(self) -> list[int]:
        """The distinct budgets of the groups that evict, in ascending order."""
        return sorted({group.slots for group in self.groups if not group.ring})

    @property
    def mean_budget(self) -> float:
        """Over the heads that evict, or over the rings if none does."""
        groups = [group for group in self.groups if not group.ring] or self.groups
        return statistics.fmean(group.slots for group in groups for _ in group.heads)

    @property
    def slots(self) -> list[list[int]]:
        """For each store, the slots of each head."""
        of = {(g.store, head): g.slots for g in self.groups for head in g.heads}
        return [[of[i, head] for head in range(s.heads)] for i, s in enumerate(self.stores)]

    @cached_property
    def longest_step(self) -> int:
        return min([self.chunk, *(group.slots for group in self.groups)])

    def full_cache_bytes(self, tokens: int) -> int:
        """What one sequence of this length would hold without a budget."""
        attention = sum(s.token_bytes * min(tokens, s.window or tokens) for s in self.stores)
        return attention + sum(t.nbytes for t in self.recurrent)

    def is_due(self, budget: int, seen: int) -> bool:
        """Whether a head that has seen this many tokens must free slots before the next one."""
        return seen >= budget and (seen - budget) % self.chunk == 0

    def room(self, budget: int, seen: int) -> int:
        """How many tokens the head can then take before it is due again."""
        return budget - seen if seen < budget else self.chunk - (seen - budget) % self.chunk

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Layout:
        def tensors(entries: list[dict[str, Any]]) -> tuple[StateTensor, ...]:
            return tuple(StateTensor(**{**t, "shape": tuple(t["shape"])}) for t in entries)

        groups = [
            Group(g["store"], tuple(g["heads"]), g["slots"], g["ring"], tensors(g["tensors"]))
            for g in data["groups"]
        ]
        return cls(
            sites=tuple(data["sites"]),
            stores=tuple(Store(**store) for store in data["stores"]),
            groups=tuple(groups),
            carried=tensors(data["carried"]),
            chunk=data["chunk"],
            policy=data["policy"],
            kv_bits=data["kv_bits"],
        )


@dataclass(frozen=True)
class Needs:
    """The state that a model calls for, whatever the budget."""

    sites: tuple[int, ...]
    stores: tuple[Store, ...]
    carried: tuple[StateTensor, ...]

    def lay_out(
        self, budgets: Sequence[Sequence[int]], chunk: int, policy: Policy, kv_bits: int | None
    ) -> Layout:
        """Group the heads by ``budgets[store][head]``, and list each group's tensors."""
        groups, carried = list[Group](), self.carried
        for number, (store, wanted) in enumerate(zip(self.stores, budgets, strict=True)):
            sizes = [min(budget, store.window or budget) for budget in wanted]
            for slots in dict.fromkeys(sizes):
                heads = tuple(h for h, size in enumerate(sizes) if size == slots)
                ring = slots == store.window
                fields = _contents(store, kv_bits) | ({} if ring else _books(store, policy, chunk))
                tensors = tuple(
                    StateTensor(
                        f"g{len(groups)}_{field}",
                        (len(heads), slots, *shape),
                        dtype,
                        "slot" if field == "positions" else "zeros",
                    )
                    for field, (shape, dtype) in fields.items()
                )
                if kv_bits == 4:
                    shape, dtype = (len(heads), residuals.RECENT, store.key_width), residuals.DTYPE
                    carried += (StateTensor(f"g{len(groups)}_residuals", shape, dtype_name(dtype)),)
                groups.append(Group(number, heads, slots, ring, tensors))
        described = policy.describe()
        return Layout(self.sites, self.stores, (*groups,), carried, chunk, described, kv_bits)


Fields = dict[str, tuple[tuple[int, ...], str]]  # name -> shape of one slot, type


def _contents(store: Store, kv_bits: int | None) -> Fields:
    fields: Fields = {}
    for name, width in (("key", store.key_width), ("value", store.value_width)):
        if width and kv_bits is None:
            fields[f"{name}s"] = (width,), store.dtype
        elif width and kv_bits is not None:
            if kv_bits == 4 and width % 2:
                raise ValueError(
                    f"kv_bits=4 packs pairs, but this model's {name}s are {width} wide"
                )
            fields[f"{name}s"] = (quantize.packed_width(width, kv_bits),), "uint8"
            fields[f"{name}_scales"] = (1,), dtype_name(quantize.SCALE_DTYPE)
    return fields


def _books(store: Store, policy: Policy, chunk: int) -> Fields:
    # A free slot already bears the position of the token that will fill it. The causal mask
    # therefore hides it, and a step has nothing to write but keys and values.
    fields: Fields = {"positions": ((), "int32")}
    dtype = dtype_name(precise(getattr(torch, store.dtype)))
    if counters := policy.counters(chunk):
        fields["tally"] = (counters,), dtype
    return fields | dict.fromkeys(policy.notes, ((), dtype))
