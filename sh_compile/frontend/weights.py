"""The fingerprint of a model's weights, by which a saved cache knows its model."""

import functools
import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..runtime import Weights


def identify(weights: Sequence[Tensor], buffers: Sequence[Tensor] = ()) -> Weights:
    """Return a ``Weights`` that hashes these tensors anew whenever its fingerprint is asked for."""
    return Weights(functools.partial(_fingerprint, weights, buffers))


def _fingerprint(weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> str:
    """Hash every byte of the weights, whatever their names and order, and the buffers' values.

    Saved caches and export folders hold the result, so it must stay the same from release to
    release.
    """
    # Buffers such as RoPE's are computed, and their last bits differ among machines.
    rounded = [x.to(torch.bfloat16) for x in buffers if x.is_floating_point()]
    sums = {_checksum(part) for x in (*weights, *rounded) for part in plain_parts(x)}
    return f"{zlib.crc32(str(sorted(sums)).encode()):08x}"


def plain_parts(x: Tensor) -> Iterator[Tensor]:
    """Yield the tensor itself, or those that it wraps if it is a subclass such as torchao's."""
    if hasattr(x, "__tensor_flatten__"):
        for name in x.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(x, name))
    else:
        yield x


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
