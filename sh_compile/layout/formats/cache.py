"""``sh_compile.cache``: safetensors with each state tensor under its name, and this metadata."""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import safetensors
from pydantic import Field, Json, NonNegativeInt

from ...files import PathLike
from ..state import Layout, StateTensor, dtype_name
from . import Format
from .layout import StoredLayout

Contents = Callable[[str], memoryview]  # the bytes of a tensor, by its name


class CacheHeader(Format):
    NAME, VERSION = "sh_compile.cache", 1

    model: str  # the fingerprint of the weights
    layout: Json[StoredLayout]
    seen: Json[Annotated[list[NonNegativeInt], Field(min_length=1)]]
    hashes: Json[list[int]]
    checksum: int | None = None

    @classmethod
    def of(cls, model: str, layout: Layout, seen: list[int], hashes: list[int]) -> Self:
        stored = StoredLayout.of(layout)
        return cls.model_construct(model=model, layout=stored, seen=seen, hashes=hashes)

    def metadata(self, contents: Contents) -> dict[str, str]:
        """safetensors takes only strings."""
        fields = self.dump() | {"checksum": self.checksum_with(contents)}
        return {name: x if isinstance(x, str) else json.dumps(x) for name, x in fields.items()}

    def checksum_with(self, contents: Contents) -> int:
        """CRC-32 of the rows' counts and hashes, and then of each tensor in the layout's order."""
        total = zlib.crc32(json.dumps([self.seen, self.hashes]).encode())
        for t in self.layout.load().tensors:
            total = zlib.crc32(contents(t.name), total)
        return total

    def describes(self, arrays: Mapping[str, Any]) -> bool:
        def fits(t: StateTensor, array: Any) -> bool:
            slots = max(*self.seen, *array.shape[2:3], 0)  # those never in use may be left out
            shape = (len(self.seen), *t.narrowed(slots))
            return tuple(array.shape) == shape and dtype_name(array.dtype) == t.dtype

        tensors = {t.name: t for t in self.layout.load().tensors}
        whole = len(self.hashes) == len(self.seen) and set(arrays) == set(tensors)
        return whole and all(fits(t, arrays[name]) for name, t in tensors.items())


def read_cache(path: PathLike, library: str) -> tuple[CacheHeader, dict[str, Any]]:
    try:
        with safetensors.safe_open(path, library) as file:
            header, names = CacheHeader.parse(file.metadata(), path), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"{path} is missing, truncated or not a saved cache: {error}") from error
    if not header.describes(arrays):
        raise ValueError(f"{path} is damaged: its tensors do not match its header")
    return header, arrays
