"""The keys and values of an encoder's output, which are made once for a row and only read."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..layout import dtype_name
from .backend import Array, Device

HIDDEN = -1e30


@dataclass(frozen=True, eq=False)
class EncoderKV:
    """Of one row, without padding. Copies of the row share it."""

    arrays: Sequence[Array]  # each site's keys and values, [heads, tokens, width]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays)


@dataclass(frozen=True)
class Stacked:
    """The sources of a batch, as a step takes them."""

    sources: tuple[EncoderKV, ...] = ()
    arrays: Sequence[Array] = ()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.arrays) if len(self.sources) > 1 else 0

    @classmethod
    def of(cls, sources: tuple[EncoderKV, ...], device: Device) -> "Stacked":
        lengths = [source.arrays[0].shape[1] for source in sources]
        bias = device.empty((len(sources), max(lengths)), "float32")
        for row, length in enumerate(lengths):
            bias[row, :length] = 0
            bias[row, length:] = HIDDEN
        by_site = zip(*(source.arrays for source in sources), strict=True)
        return cls(sources, [bias, *(_padded(rows, max(lengths), device) for rows in by_site)])


def _padded(rows: Sequence[Array], length: int, device: Device) -> Array:
    if len(rows) == 1:
        return rows[0][None]
    heads, _, width = rows[0].shape
    stacked = device.empty((len(rows), heads, length, width), dtype_name(rows[0].dtype))
    for padded, row in zip(stacked, rows, strict=True):
        padded[:, : row.shape[1]] = row
        padded[:, row.shape[1] :] = 0
    return stacked
