"""The cross-attention keys and values of an encoder-decoder.

They are computed once for each sequence, from its encoder's output, and are never evicted.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..layout import dtype_name
from .device import Array, Device

MASKED = -1e30  # the attention bias of padding


@dataclass(frozen=True, eq=False)
class EncoderKV:
    """One sequence's cross-attention keys and values, without padding. Its copies share them."""

    arrays: Sequence[Array]  # each layer's keys and then its values, [heads, tokens, width]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


@dataclass(frozen=True)
class EncoderKVBatch:
    """The cross-attention keys and values of a batch, padded and stacked as a step takes them."""

    rows: tuple[EncoderKV, ...] = ()
    arrays: Sequence[Array] = ()  # a bias [batch, tokens], then [batch, heads, tokens, width] each

    @classmethod
    def of(cls, rows: tuple[EncoderKV, ...], device: Device) -> EncoderKVBatch:
        lengths = [row.arrays[0].shape[1] for row in rows]
        bias = device.zeros((len(rows), max(lengths)), "float32")
        for row, length in enumerate(lengths):
            bias[row, length:] = MASKED
        by_layer = zip(*(row.arrays for row in rows), strict=True)
        return cls(rows, [bias, *(_stack(arrays, max(lengths), device) for arrays in by_layer)])

    @property
    def nbytes(self) -> int:
        """The memory beyond the rows' own. A batch of one is only a view of its row."""
        return sum(array.nbytes for array in self.arrays) if len(self.rows) > 1 else 0


def _stack(arrays: Sequence[Array], length: int, device: Device) -> Array:
    if len(arrays) == 1:
        return arrays[0][None]
    heads, _, width = arrays[0].shape
    stacked = device.zeros((len(arrays), heads, length, width), dtype_name(arrays[0].dtype))
    for padded, array in zip(stacked, arrays, strict=True):
        padded[:, : array.shape[1]] = array
    return stacked
