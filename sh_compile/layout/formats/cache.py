"""``sh_compile.cache``: safetensors with each state tensor under its name, and this metadata.

Version 2 adds pins, recall and offsets. With recall, the tensor ``ids`` has the rows' tokens, one
row after the other. In version 3 it may hold -1, for a token whose id is not known. Version 4 adds
the tensor ``index``: the bytes of recall's index, for each row that is ``indexed``. Version 5 adds
the ``biases`` of a row's spans.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import safetensors
from pydantic import Field, FiniteFloat, Json, NonNegativeInt

from ...files import FileKind, PathLike
from ..fingerprint import LogitFingerprint
from ..state import Layout, StateTensor, dtype_name
from . import Format, Schema, added
from .layout import StoredLayout

TensorBytes = Callable[[str], memoryview]  # the bytes of a tensor, by its name
IDS = "ids"
INDEX = "index"


class StoredRow(Schema):
    """The fields of a ``runtime.Sequence`` of the same names. ``offset`` is its ``rope_offset``.

    ``recalled`` has the spans' starts, and ``biases`` has their biases unless all are 0.
    """

    pinned: NonNegativeInt
    skipped: NonNegativeInt
    recalled: tuple[NonNegativeInt, ...]
    offset: int = Field(default=0, exclude_if=lambda value: not value)
    indexed: bool = Field(default=False, exclude_if=lambda value: not value)
    biases: tuple[FiniteFloat, ...] = Field(default=(), exclude_if=lambda value: not value)

    @property
    def spans(self) -> list[tuple[int, float]]:
        """The start and the bias of each span."""
        return list(zip(self.recalled, self.biases or [0.0] * len(self.recalled), strict=True))


class CacheHeader(Format):
    NAME = "sh_compile.cache"
    VERSION = 5

    model: str  # the fingerprint of the weights
    behaviour: Json[LogitFingerprint] | None = added()
    layout: Json[StoredLayout]
    seen: Json[Annotated[list[NonNegativeInt], Field(min_length=1)]]
    hashes: Json[list[int]]
    rows: Json[list[StoredRow]] | None = added()
    lacks_ids: Json[bool] | None = added()  # whether `ids` holds -1
    checksum: int | None = None

    @classmethod
    def of(
        cls,
        *,
        model: str,
        behaviour: LogitFingerprint | None,
        layout: Layout,
        seen: list[int],
        hashes: list[int],
        rows: list[StoredRow],
        lacks_ids: bool,
    ) -> Self:
        wanted = rows if layout.recall or any(row.pinned or row.offset for row in rows) else None
        return cls.model_construct(
            model=model,
            behaviour=behaviour,
            layout=StoredLayout.of(layout),
            seen=seen,
            hashes=hashes,
            rows=wanted,
            lacks_ids=True if layout.recall and lacks_ids else None,
        )

    @property
    def version(self) -> int:
        if any(row.biases for row in self.each_row):
            return 5
        if self.has_index:
            return 4
        if self.lacks_ids:
            return 3
        return 1 if self.rows is None else 2

    @property
    def each_row(self) -> list[StoredRow]:
        return self.rows or [StoredRow(pinned=0, skipped=0, recalled=())] * len(self.seen)

    @property
    def has_index(self) -> bool:
        return any(row.indexed for row in self.each_row)

    @property
    def num_indexed(self) -> list[int]:
        """How many tokens of each row have keys in the index."""
        return [seen * row.indexed for seen, row in zip(self.seen, self.each_row, strict=True)]

    def metadata(self, contents: TensorBytes) -> dict[str, str]:
        """Return the header with its checksum as strings, which is all that safetensors takes."""
        fields = self.dump() | {"checksum": self.checksum_with(contents)}
        return {name: x if isinstance(x, str) else json.dumps(x) for name, x in fields.items()}

    def checksum_with(self, contents: TensorBytes) -> int:
        """CRC-32 of what is known of the rows, and then of each tensor in the layout's order."""
        rows = [list(row.model_dump().values()) for row in self.rows or ()]
        total = zlib.crc32(json.dumps([self.seen, self.hashes, *rows]).encode())
        for name in self._tensor_names():
            total = zlib.crc32(contents(name), total)
        return total

    def _tensor_names(self) -> list[str]:
        names = [tensor.name for tensor in self.layout.load().tensors]
        if self.layout.recall:
            names.append(IDS)
        if self.has_index:
            names.append(INDEX)
        return names

    def describes(self, arrays: Mapping[str, Any]) -> bool:
        """Whether a file's tensors have the names, shapes and types that this header calls for."""
        if not len(self.seen) == len(self.hashes) == len(self.each_row):
            return False
        taken = [seen - row.skipped for seen, row in zip(self.seen, self.each_row, strict=True)]

        def fits(t: StateTensor, array: Any) -> bool:
            slots = max(*taken, *array.shape[2:3], 0)  # those never in use may be left out
            shape = (len(self.seen), *t.narrowed(slots))
            return tuple(array.shape) == shape and dtype_name(array.dtype) == t.dtype

        tensors = {t.name: t for t in self.layout.load().tensors}
        whole = set(arrays) == set(self._tensor_names())
        if IDS in arrays and tuple(arrays[IDS].shape) != (sum(self.seen),):
            return False
        if INDEX in arrays and not self._describes_index(arrays[INDEX]):
            return False
        return whole and all(fits(t, arrays[name]) for name, t in tensors.items())

    def _describes_index(self, index: Any) -> bool:
        spec = self.layout.load().index
        if spec is None or dtype_name(index.dtype) != "uint8":
            return False
        return tuple(index.shape) == (sum(self.num_indexed) * spec.token_bytes,)


def _is_cache(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return (file.metadata() or {}).get("format") == CacheHeader.NAME
    except (OSError, safetensors.SafetensorError):
        return False


CACHE_FILE = FileKind("a saved cache", _is_cache)


def read_cache_file(path: PathLike, library: str) -> tuple[CacheHeader, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, library) as file:
            header = CacheHeader.parse(file.metadata(), path)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is missing, truncated or not a saved cache: {error}") from error
    if not header.describes(arrays):
        raise ValueError(f"{path} is damaged: its tensors do not match its header")
    return header, arrays
