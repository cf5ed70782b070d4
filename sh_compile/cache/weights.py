"""Ties a cache, and a graph's constants, to the weights that they were made from."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class Watch:
    """Counts changes in place to some tensors, without keeping them alive."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._watched = [(weakref.ref(x), x._version) for x in tensors if not x.is_inference()]

    def changes(self) -> int:
        alive = ((reference(), then) for reference, then in self._watched)
        return sum(x._version - then for x, then in alive if x is not None)


class Weights:
    """Those that a graph reads. Their fingerprint is slow, so it waits until it is needed."""

    def __init__(self, weights: Iterable[Tensor] = (), buffers: Iterable[Tensor] = ()) -> None:
        self._weights, self._buffers = list(weights), list(buffers)
        self.changes = Watch(self._weights).changes
        self._fingerprints: dict[int, str] = {}

    @classmethod
    def known_as(cls, fingerprint: str) -> Weights:
        """Weights that cannot change, and are not kept."""
        weights = cls()
        weights._fingerprints[0] = fingerprint
        return weights

    def fingerprint(self) -> str:
        """From every byte of the weights, whatever their names and order, and the buffers' values.

        Saved caches and export folders hold it, so it must stay the same from release to release.
        """
        if (version := self.changes()) not in self._fingerprints:
            # Buffers such as RoPE's are computed, and their last bits differ among machines.
            rounded = [x.to(torch.bfloat16) for x in self._buffers if x.is_floating_point()]
            sums = {_checksum(part) for x in self._weights + rounded for part in _plain_parts(x)}
            self._fingerprints[version] = f"{zlib.crc32(str(sorted(sums)).encode()):08x}"
        return self._fingerprints[version]


def _plain_parts(x: Tensor) -> Iterator[Tensor]:
    """A quantised weight is a subclass that wraps several tensors."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(x, name))
    else:
        yield x


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
