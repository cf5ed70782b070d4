"""Takes a step's inputs from numpy to a GPU in one copy, for which the CPU does not wait."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 16  # bytes. Inductor would copy an input that is less aligned.


class InputBuffer:
    """One block of GPU memory, with a tensor in it for each of some arrays."""

    def __init__(self, like: Sequence[np.ndarray], device: torch.device) -> None:
        self.starts = []
        size = 0
        for array in like:
            self.starts.append(size)
            size += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = list(map(self._tensor_at, self.starts, like))

    def upload(self, arrays: Sequence[np.ndarray]) -> None:
        """Give the tensors the values of arrays that have the shapes and types of ``like``."""
        packed = np.zeros(len(self.memory), np.uint8)
        for start, array in zip(self.starts, arrays, strict=True):
            packed[start : start + array.nbytes].view(array.dtype)[:] = array.ravel()
        # The last copy may not have begun, so its pinned memory must not be written again. This
        # takes a block from torch's cache, which hands out only those whose copies are done.
        with torch.cuda.device(self.memory.device):
            pinned = torch.from_numpy(packed).pin_memory()
        self.memory.copy_(pinned, non_blocking=True)

    def _tensor_at(self, start: int, like: np.ndarray) -> Tensor:
        # It gets a storage of its own. Of a view, Dynamo would guard the base and the offset.
        storage = self.memory.untyped_storage()[start : start + like.nbytes]
        tensor = self.memory.new_empty(0, dtype=getattr(torch, like.dtype.name))
        strides = [math.prod(like.shape[dim + 1 :]) for dim in range(like.ndim)]
        return tensor.set_(storage, 0, like.shape, strides)


def upload(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return the arrays as tensors on a device. On the CPU they share the arrays' memory."""
    if device.type != "cuda":
        return [torch.from_numpy(array).to(device) for array in arrays]
    buffer = InputBuffer(arrays, device)
    buffer.upload(arrays)
    return buffer.tensors
