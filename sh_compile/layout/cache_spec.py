"""Laying out the cache from what the model and the policy need, and a budget for each head.

A *store* is the keys and values that one or more attentions, or *sites*, read. A *group* is those
heads of a store that have the same budget of slots. ``state.py`` says more.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from .state import SCALES, Group, Layout, Role, StateTensor, Store, item_size

RECENT = 16  # at 4 bits, a head keeps the residuals of so many keys
SCALE_DTYPE = "float16"  # of a quantized key or value

Field = tuple[str, Role, tuple[int, ...], str]  # name, role, the shape of one slot, type


class PolicySpec(Protocol):
    """The part of ``policies.Policy`` that sizes the state."""

    notes: ClassVar[tuple[str, ...]]

    def default_chunk(self, budget: int) -> int: ...
    def smallest_budget(self, chunk: int) -> int: ...
    def counters(self, chunk: int) -> int: ...
    def describe(self) -> str: ...


@dataclass(frozen=True)
class CacheSpec:
    """What a model needs of a cache, whatever the budget."""

    sites: tuple[int, ...]
    stores: tuple[Store, ...]
    recurrent: tuple[StateTensor, ...]

    def lay_out(
        self, budgets: Sequence[Sequence[int]], chunk: int, policy: PolicySpec, kv_bits: int | None
    ) -> Layout:
        """Group the heads by ``budgets[store][head]``, and list each group's tensors."""
        groups: list[Group] = []
        for number, (store, wanted) in enumerate(zip(self.stores, budgets, strict=True)):
            sizes = [min(budget, store.window or budget) for budget in wanted]
            for slots in dict.fromkeys(sizes):
                heads = tuple(h for h, size in enumerate(sizes) if size == slots)
                owner = f"g{len(groups)}"
                ring = slots == store.window
                fields = _keys_and_values(store, kv_bits)
                if kv_bits and (outliers := store.outliers_of(heads)):
                    channels = max(map(len, outliers))
                    precise = max("float32", store.dtype, key=item_size)
                    fields += [(Role.KEY_OUTLIERS, Role.KEY_OUTLIERS, (channels,), precise)]
                fields += _for_indexer(store, slots)
                if not ring:
                    fields += _for_eviction(store, policy, chunk)
                tensors = tuple(
                    StateTensor(owner, str(name), role, (len(heads), slots, *shape), dtype)
                    for name, role, shape, dtype in fields
                )
                residuals = _residuals(owner, len(heads), store) if kv_bits == 4 else None
                groups.append(
                    Group(
                        store=number,
                        heads=heads,
                        slots=slots,
                        ring=ring,
                        tensors=tensors,
                        residuals=residuals,
                    )
                )
        return Layout(
            sites=self.sites,
            stores=self.stores,
            groups=tuple(groups),
            recurrent=self.recurrent,
            chunk=chunk,
            policy=policy.describe(),
            kv_bits=kv_bits,
        )


def _keys_and_values(store: Store, kv_bits: int | None) -> list[Field]:
    fields: list[Field] = []
    for role, width in ((Role.KEYS, store.key_width), (Role.VALUES, store.value_width)):
        if kv_bits == 4 and width % 2:
            raise ValueError(f"kv_bits=4 packs pairs, but this model's {role} are {width} wide")
        if width and kv_bits:
            fields += [(role, role, (width * kv_bits // 8,), "uint8")]
            fields += [(SCALES[role], SCALES[role], (1,), SCALE_DTYPE)]
        elif width:
            fields += [(role, role, (width,), store.dtype)]
    return fields


def _for_indexer(store: Store, slots: int) -> list[Field]:
    """Return the field for a sparse-attention indexer's keys, unless it would select every slot."""
    if not (store.index_width and store.selected and store.selected < slots):
        return []
    return [(Role.INDEX_KEYS, Role.INDEX_KEYS, (store.index_width,), store.dtype)]


def _for_eviction(store: Store, policy: PolicySpec, chunk: int) -> list[Field]:
    """Return the fields that only an evicting head has: positions, and the policy's own state."""
    # A free slot already bears the position of the token that will fill it. The causal mask
    # therefore hides it, and a step has nothing to write but keys and values.
    fields: list[Field] = [(Role.POSITIONS, Role.POSITIONS, (), "int32")]
    dtype = max("float32", store.dtype, key=item_size)
    if counters := policy.counters(chunk):
        fields += [(Role.TALLY, Role.TALLY, (counters,), dtype)]
    for note in dict.fromkeys(policy.notes):
        if note in set(Role) - {Role.BIAS, Role.NOTE, Role.RESIDUALS, Role.RECURRENT}:
            raise ValueError(f"{policy.describe()} has a note {note!r}, but that name is taken")
        fields += [(note, Role.BIAS if note == Role.BIAS else Role.NOTE, (), dtype)]
    return fields


def _residuals(owner: str, heads: int, store: Store) -> StateTensor:
    shape = heads, RECENT, store.key_width
    return StateTensor(owner, Role.RESIDUALS.value, Role.RESIDUALS, shape, "float16")
