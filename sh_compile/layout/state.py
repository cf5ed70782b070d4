"""The shape of a model's state.

A *site* is one attention in the graph. A *store* is the keys and values that one or more sites
read. A *group* is those heads of a store that have the same budget; it owns tensors
[batch, heads, slots, ...], so heads with small budgets really are small. A *slot* holds one token's
key and value, and a *ring* is a group whose sliding window fits its budget.

A head's *budget* is its number of slots, and one eviction frees a *chunk* of them. *Pinned* tokens
and recalled *spans* of evicted text take the first slots; see ``reserved_slots.py``.
"""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np

from .index_spec import IndexSpec
from .reserved_slots import SINKS, Recall, reservable_slots


def dtype_name(dtype: object) -> str:
    """Return the name of a torch or numpy type, such as ``"float32"``."""
    return str(dtype).removeprefix("torch.")


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


class Role(StrEnum):
    """What a state tensor is for."""

    # A group's tensors, with an entry for each slot:
    KEYS = "keys"
    KEY_SCALES = "key_scales"
    KEY_OUTLIERS = "key_outliers"
    VALUES = "values"
    VALUE_SCALES = "value_scales"
    INDEX_KEYS = "index_keys"  # by which an indexer selects slots; never quantized
    POSITIONS = "positions"
    TALLY = "tally"  # the attention that a slot has drawn, as the policy counts it
    BIAS = "bias"  # kept by the policy, and added to the slot's scores
    NOTE = "note"  # kept by the policy for itself
    # State without slots:
    RESIDUALS = "residuals"  # what 4-bit quantization took from a group's newest keys
    RECURRENT = "recurrent"  # of a recurrent layer or a running sum


SCALES = {Role.KEYS: Role.KEY_SCALES, Role.VALUES: Role.VALUE_SCALES}  # in a quantized cache


@dataclass(frozen=True)
class Store:
    """The keys and values that one or more attention sites read."""

    heads: int
    key_width: int
    value_width: int  # 0 if the keys serve as values too, as in latent attention
    dtype: str
    window: int | None  # no reader sees a key this far back, or further
    span: int | None  # no reader sees a key outside its own aligned run of this many positions
    token_bytes: int  # what a token costs in a full cache
    # In a quantized cache, for each head, the channels of its keys that are not quantized.
    outliers: tuple[tuple[int, ...], ...] | None = None
    # In learned sparse attention, how many keys the indexer takes, and the width of its own.
    selected: int | None = None
    index_width: int | None = None

    def outliers_of(self, heads: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        """Return each head's unquantized key channels, or () if none of these heads has any."""
        found = tuple(self.outliers[head] for head in heads) if self.outliers else ()
        return found if any(found) else ()


@dataclass(frozen=True)
class StateTensor:
    """The name, role, shape and type of one tensor of the cache."""

    owner: str  # "g3" for group 3, or "c0" for the first recurrent state
    field: str  # tells it from the owner's other tensors
    role: Role
    shape: tuple[int, ...]  # of one row; (heads, slots, ...) if it has slots
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.owner}_{self.field}"

    @property
    def key(self) -> Role | str:
        return self.field if self.role is Role.NOTE else self.role

    @property
    def has_slots(self) -> bool:
        return self.role not in (Role.RESIDUALS, Role.RECURRENT)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    def narrowed(self, slots: int) -> tuple[int, ...]:
        """Return the shape of one row, with at most so many slots."""
        if not self.has_slots:
            return self.shape
        return self.shape[0], min(slots, self.shape[1]), *self.shape[2:]


@dataclass(frozen=True)
class Group:
    """The heads of a store that have the same budget, and the tensors that they own."""

    store: int
    heads: tuple[int, ...]
    slots: int
    ring: bool  # a sliding window that fits: the oldest slot is overwritten, and nothing is lost
    tensors: tuple[StateTensor, ...]  # those with slots
    residuals: StateTensor | None

    def __contains__(self, role: Role) -> bool:
        return any(t.role is role for t in self.tensors)

    def __getitem__(self, role: Role) -> StateTensor:
        return {t.role: t for t in self.tensors}[role]


@dataclass(frozen=True)
class Layout:
    """Every tensor of a model's cache, and the settings that they were sized for."""

    sites: tuple[int, ...]  # the store that each site reads
    stores: tuple[Store, ...]
    groups: tuple[Group, ...]
    recurrent: tuple[StateTensor, ...]  # the state that the model would have with a full cache too
    chunk: int
    policy: str
    kv_bits: int | None
    recall: Recall | None = None

    @cached_property
    def tensors(self) -> list[StateTensor]:
        """All state, in the order in which a step graph takes it."""
        residuals = [group.residuals for group in self.groups if group.residuals]
        return [*(t for group in self.groups for t in group.tensors), *self.recurrent, *residuals]

    @property
    def nbytes(self) -> int:
        """The bytes of one sequence's state."""
        return sum(t.nbytes for t in self.tensors)

    @property
    def dtype(self) -> str:
        """The model's type: the narrowest in which it makes keys."""
        return min((store.dtype for store in self.stores), key=item_size)

    @cached_property
    def budgets(self) -> list[int]:
        """The distinct budgets of the groups that evict, in ascending order."""
        return sorted({group.slots for group in self.groups if not group.ring})

    @property
    def mean_budget(self) -> float:
        """The mean slots of the heads that evict, or of the rings if none does."""
        groups = [group for group in self.groups if not group.ring] or self.groups
        return statistics.fmean(group.slots for group in groups for _ in group.heads)

    @property
    def slots(self) -> list[list[int]]:
        """For each store, the slots of each head."""
        slots_of = {(g.store, head): g.slots for g in self.groups for head in g.heads}
        return [[slots_of[i, head] for head in range(s.heads)] for i, s in enumerate(self.stores)]

    @cached_property
    def longest_step(self) -> int:
        return min([self.chunk, *(group.slots for group in self.groups)])

    def recalls_into(self, slots: int) -> bool:
        """Whether evicting heads with this budget take recalled spans."""
        return self.recall is not None and self.recall.fits(slots, self.chunk)

    @property
    def index(self) -> IndexSpec | None:
        """The heads by which recall searches, if it has any."""
        return self.recall.index if self.recall else None

    def holds_spans_of(self, other: Layout) -> bool:
        """Whether the spans that were recalled under another layout lie where this one has them."""
        if self.recall is None or other.recall is None:
            return self.recall == other.recall
        return (
            self.recall.span == other.recall.span
            and self.recall.spans >= other.recall.spans
            and all(self.recalls_into(b) == other.recalls_into(b) for b in self.budgets)
        )

    @property
    def most_pinned(self) -> int:
        """The tokens that a sequence may pin: any number if no head evicts."""
        return min((reservable_slots(b, self.chunk) for b in self.budgets), default=sys.maxsize)

    def spans_beside(self, pinned: int) -> int:
        """Return how many recalled spans fit beside so many pinned tokens."""
        budgets = [budget for budget in self.budgets if self.recalls_into(budget)]
        if self.recall is None or not budgets:
            return 0
        room = reservable_slots(min(budgets), self.chunk) - max(pinned, SINKS)
        return min(max(room, 0) // self.recall.span, self.recall.spans)

    def groups_of(self, store: int) -> list[Group]:
        return [group for group in self.groups if group.store == store]

    def full_cache_bytes(self, tokens: int) -> int:
        """What one sequence of this length would hold without a budget."""
        attention = sum(s.token_bytes * min(tokens, s.window or tokens) for s in self.stores)
        return attention + sum(t.nbytes for t in self.recurrent)

    def without_outliers(self) -> Layout:
        """Return the layout that quantizes every channel of the keys.

        Its state is this layout's, with outliers of zero.
        """
        stores = tuple(replace(store, outliers=None) for store in self.stores)
        groups = tuple(
            replace(g, tensors=tuple(t for t in g.tensors if t.role is not Role.KEY_OUTLIERS))
            for g in self.groups
        )
        return replace(self, stores=stores, groups=groups)

    def converted(self, dtype: str) -> Layout:
        """Return the layout for the same model in another floating-point type."""
        old = self.dtype
        in_own_type = (Role.KEYS, Role.VALUES, Role.INDEX_KEYS, Role.RECURRENT)

        def tensors(given: Sequence[StateTensor]) -> tuple[StateTensor, ...]:
            return tuple(
                replace(t, dtype=dtype) if t.dtype == old and t.role in in_own_type else t
                for t in given
            )

        stores = tuple(
            replace(s, dtype=dtype, token_bytes=s.token_bytes * item_size(dtype) // item_size(old))
            if s.dtype == old
            else s
            for s in self.stores
        )
        groups = tuple(replace(g, tensors=tensors(g.tensors)) for g in self.groups)
        return replace(self, stores=stores, groups=groups, recurrent=tensors(self.recurrent))

    def mismatch(self, ours: Layout, same_model: bool) -> str | None:
        """Return why a model with the layout ``ours`` cannot use this one's state, or None.

        Recall does not count, since it changes no tensor.
        """
        shapes = {(x.without_outliers().stores, x.recurrent) for x in (self, ours)}
        if not same_model or len(shapes) > 1:
            return "another model"
        for what, a, b in (
            ("policy", self.policy, ours.policy),
            ("budget", self.budgets, ours.budgets),
            ("chunk", self.chunk, ours.chunk),
            ("kv_bits", self.kv_bits, ours.kv_bits),
        ):
            if a != b:
                return f"another {what}: {a}, not {b}"
        if self.stores != ours.stores:
            return "other channels of the keys set apart from quantization"
        return None if replace(self, recall=ours.recall) == ours else "another budget plan"
