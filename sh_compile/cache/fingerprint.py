"""Tells models apart, so that a cache is used only with the weights that made it.

Saved caches and export folders hold the result, so it must stay the same from release to release.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def fingerprint(weights: Iterable[Tensor], buffers: Iterable[Tensor]) -> str:
    """From every byte of the weights, whatever their names and order, and the buffers' values."""
    # Buffers such as RoPE's frequencies are computed, and their last bits differ among machines.
    rounded = [x.to(torch.bfloat16) for x in buffers if x.is_floating_point()]
    sums = {_checksum(part) for x in (*weights, *rounded) for part in _plain_parts(x)}
    return f"{zlib.crc32(str(sorted(sums)).encode()):08x}"


def _plain_parts(x: Tensor) -> Iterator[Tensor]:
    """A quantised weight is a subclass that wraps several tensors."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from _plain_parts(getattr(x, name))
    else:
        yield x


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
