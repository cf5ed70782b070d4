"""A layout as saved caches and manifests hold it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from ..index_spec import IndexSpec, RetrievalHead
from ..reserved_slots import Recall
from ..state import Group, Layout, Role, StateTensor, Store
from . import DtypeName, Schema, added

# The files have no roles. A tensor is named OWNER_FIELD, and any other field is a note.
SLOT_ROLES = {
    "keys": Role.KEYS, "key_scales": Role.KEY_SCALES, "values": Role.VALUES,
    "value_scales": Role.VALUE_SCALES, "positions": Role.POSITIONS, "tally": Role.TALLY,
    "bias": Role.BIAS, "key_outliers": Role.KEY_OUTLIERS, "index_keys": Role.INDEX_KEYS,
}  # fmt: skip


class StoredTensor(Schema):
    name: str
    shape: tuple[int, ...]
    dtype: DtypeName
    initial: Literal["zeros", "slot"]

    @classmethod
    def of(cls, t: StateTensor) -> StoredTensor:
        initial: Any = "slot" if t.role is Role.POSITIONS else "zeros"
        return cls(name=t.name, shape=t.shape, dtype=t.dtype, initial=initial)

    def load(self, roles: Mapping[str, Role], otherwise: Role) -> StateTensor:
        owner, _, field = self.name.partition("_")
        return StateTensor(owner, field, roles.get(field, otherwise), self.shape, self.dtype)


class StoredStore(Schema):
    """A ``Store`` in a file. The fields are matched by name, so a rename there fails here."""

    heads: int
    key_width: int
    value_width: int
    dtype: DtypeName
    window: int | None
    span: int | None
    token_bytes: int
    outliers: tuple[tuple[int, ...], ...] | None = added()
    selected: PositiveInt | None = added()
    index_width: PositiveInt | None = added()


class StoredGroup(Schema):
    store: int
    heads: tuple[int, ...]
    slots: int
    ring: bool
    tensors: tuple[StoredTensor, ...]


class StoredRetrievalHead(Schema):
    site: NonNegativeInt
    kv_head: NonNegativeInt
    query_heads: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class StoredIndexSpec(Schema):
    heads: Annotated[tuple[StoredRetrievalHead, ...], Field(min_length=1)]
    width: Annotated[PositiveInt, Field(multiple_of=2)]

    def load(self) -> IndexSpec:
        return IndexSpec(tuple(RetrievalHead(**dict(head)) for head in self.heads), self.width)


class StoredRecall(Schema):
    spans: PositiveInt
    span: PositiveInt
    index: StoredIndexSpec | None = added()

    def load(self) -> Recall:
        return Recall(self.spans, self.span, self.index.load() if self.index else None)


class StoredLayout(Schema):
    sites: tuple[int, ...]
    stores: tuple[StoredStore, ...]
    groups: tuple[StoredGroup, ...]
    carried: tuple[StoredTensor, ...]  # the state without slots: recurrent state and residuals
    chunk: int
    policy: str
    kv_bits: int | None
    recall: StoredRecall | None = added()

    @classmethod
    def of(cls, layout: Layout) -> StoredLayout:
        stores = tuple(StoredStore.model_validate(s, from_attributes=True) for s in layout.stores)
        groups = tuple(
            StoredGroup(
                store=g.store,
                heads=g.heads,
                slots=g.slots,
                ring=g.ring,
                tensors=tuple(map(StoredTensor.of, g.tensors)),
            )
            for g in layout.groups
        )
        carried = tuple(StoredTensor.of(t) for t in layout.tensors if not t.has_slots)
        recall = None
        if layout.recall is not None:
            recall = StoredRecall.model_validate(layout.recall, from_attributes=True)
        return cls(
            sites=layout.sites,
            stores=stores,
            groups=groups,
            carried=carried,
            chunk=layout.chunk,
            policy=layout.policy,
            kv_bits=layout.kv_bits,
            recall=recall,
        )

    @property
    def has_index(self) -> bool:
        return self.recall is not None and self.recall.index is not None

    def load(self) -> Layout:
        carried = [t.load({"residuals": Role.RESIDUALS}, Role.RECURRENT) for t in self.carried]
        residuals = {t.owner: t for t in carried if t.role is Role.RESIDUALS}
        recurrent = tuple(t for t in carried if t.role is Role.RECURRENT)
        stores = tuple(Store(**dict(store)) for store in self.stores)
        groups = []
        for number, g in enumerate(self.groups):
            tensors = tuple(t.load(SLOT_ROLES, Role.NOTE) for t in g.tensors)
            group_residuals = residuals.get(f"g{number}")
            groups.append(
                Group(
                    store=g.store,
                    heads=g.heads,
                    slots=g.slots,
                    ring=g.ring,
                    tensors=tensors,
                    residuals=group_residuals,
                )
            )
        return Layout(
            sites=self.sites,
            stores=stores,
            groups=tuple(groups),
            recurrent=recurrent,
            chunk=self.chunk,
            policy=self.policy,
            kv_bits=self.kv_bits,
            recall=self.recall.load() if self.recall else None,
        )
