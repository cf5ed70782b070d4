"""``sh_compile.cache``: safetensors with each state tensor under its name, and this metadata."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import safetensors
from pydantic import Field, Json, NonNegativeInt

from ...files import PathLike
from ..state import Layout, StateTensor, dtype_name
from . import Format
from .layout import StoredLayout


class CacheHeader(Format):
    NAME, VERSION = "sh_compile.cache", 1

    model: str  # the fingerprint of the weights
    layout: Json[StoredLayout]
    seen: Json[Annotated[list[NonNegativeInt], Field(min_length=1)]]
    hashes: Json[list[int]]

    @classmethod
    def metadata(
        cls, model: str, layout: Layout, seen: list[int], hashes: list[int]
    ) -> dict[str, str]:
        """safetensors takes only strings."""
        stored = StoredLayout.of(layout)
        fields = cls.model_construct(model=model, layout=stored, seen=seen, hashes=hashes).dump()
        return {name: x if isinstance(x, str) else json.dumps(x) for name, x in fields.items()}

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
