"""Checksums of tensors' contents, which read each byte once, on the tensor's own device.

A version counter misses an edit through ``.data`` or in inference mode, so only the values tell.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..weights import plain_parts

# A tensor's 64-bit words are laid in rows of this length, and each column is summed. The length is
# a prime, so that swapping two rows of a matrix moves their words to other columns.
COLUMNS = 1021
WORD_BYTES = 8
SAMPLE_BYTES = 64  # one cache line
SMALL_BYTES = 1024  # a tensor up to this size is its own sample


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Return a number for each tensor that changes with its values. A GPU is waited for once."""
    summaries = defaultdict[torch.device, list[tuple[int, Tensor]]](list)
    for number, tensor in enumerate(tensors):
        for part in filter(has_values, plain_parts(tensor)):
            summaries[part.device] += [(number, piece) for piece in _summary(part)]
    results = [0] * len(tensors)
    for on_device in summaries.values():
        joined = torch.cat([piece for _, piece in on_device]).cpu().numpy().data
        start = 0
        for number, piece in on_device:
            results[number] = zlib.crc32(joined[start : start + len(piece)], results[number])
            start += len(piece)
    return results


def samples(tensor: Tensor) -> list[Tensor]:
    """Return views of a few of a tensor's bytes, for a quick test of whether it has changed.

    They show an edit that touches all of the tensor, such as the merging of an adapter.
    """
    views = []
    for part in filter(has_values, plain_parts(tensor)):
        # In the order of its strides, a transposed weight is contiguous too.
        dense = part.data.permute(sorted(range(part.ndim), key=part.stride, reverse=True))
        if dense.is_contiguous():
            data = _bytes(dense)
            middle = len(data) // 2 // SAMPLE_BYTES * SAMPLE_BYTES
            views.append(data if len(data) <= SMALL_BYTES else data[middle : middle + SAMPLE_BYTES])
    return views


def has_values(tensor: Tensor) -> bool:
    """Return whether the tensor lies in memory. A hook may have kept a fake one from tracing."""
    is_fake = tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)
    return not is_fake and tensor.layout == torch.strided and not tensor.is_quantized


def _summary(tensor: Tensor) -> list[Tensor]:
    """Return the bytes of the column sums, and the bytes that fill no whole row."""
    data = _bytes(tensor.data.resolve_conj().resolve_neg().contiguous())
    row_bytes = WORD_BYTES * COLUMNS
    whole_rows = len(data) // row_bytes * row_bytes
    if not whole_rows:
        return [data]
    aligned = data.clone() if data.storage_offset() % WORD_BYTES else data
    sums = aligned[:whole_rows].view(torch.int64).view(-1, COLUMNS).sum(0)
    return [sums.view(torch.uint8), data[whole_rows:]]


def _bytes(contiguous: Tensor) -> Tensor:
    # Unlike flatten, this gives a stride of 1 to a tensor with a single element too.
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8)
