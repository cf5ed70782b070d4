"""Where a cache's tensors live, and the few array operations in which numpy and torch differ."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

# A numpy array or a torch tensor. The runtime may not import torch, so it cannot name the union.
Array: TypeAlias = Any


class Device:
    """Keeps arrays in numpy, on the CPU. ``TorchDevice`` keeps them in torch, on any device.

    Indexing, assignment and arithmetic are the same in both libraries, so they have no method here.
    """

    name = "cpu"
    library = "numpy"
    xp: ModuleType = np  # for functions that both libraries have, such as `exp` and `where`

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        array = self.empty(shape, dtype)
        array[...] = 0
        return array

    def view(self, memory: Array, shape: Sequence[int]) -> Array:
        """Return the first elements of a flat array in this shape, without copying them."""
        return memory[: math.prod(shape)].reshape(shape)

    def slice(self, memory: Array, start: int, stop: int) -> Array:
        """Return a range of a flat array, without copying it."""
        return memory[start:stop]

    def array(self, values: Array) -> Array:
        """Copy a numpy array, or one of this device's own, to this device. It does not wait."""
        return values.copy()

    def cast(self, array: Array, dtype: str) -> Array:
        """Return a copy of an array in another element type."""
        return array.astype(dtype)

    def to_numpy(self, array: Array) -> np.ndarray:
        """Bring an array to the CPU, and wait for it. The result may share its memory."""
        return array

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """Begin to copy an array to the CPU. Return a function that waits for the copy."""
        return lambda: self.to_numpy(array)

    def for_sampling(self) -> "Device":
        """Return the device on which tokens are sampled from logits that lie on this one."""
        return self

    def sort(self, array: Array) -> Array:
        """Sort each row of a matrix in ascending order."""
        return np.sort(array, axis=1)

    def largest(self, array: Array, count: int) -> Array:
        """Return the ``count`` largest values of each row of a matrix, in descending order."""
        return np.sort(np.partition(array, -count, axis=1)[:, -count:], axis=1)[:, ::-1]

    def arg_largest(self, vector: Array, count: int) -> Array:
        """Return the indices of the ``count`` largest values of a vector, the largest first."""
        best = np.argpartition(-vector, min(count, len(vector) - 1))[:count]
        return best[np.argsort(-vector[best])]

    def bytes_of(self, array: Array) -> memoryview:
        return array.data

    def save(self, arrays: dict[str, Array], path: Path, metadata: dict[str, str]) -> None:
        """Write arrays as a safetensors file."""
        safetensors.numpy.save_file(arrays, path, metadata)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def wait(self) -> None:
        """Return when the library's queued work is done, so that another may use the memory."""

    def plain_mode(self) -> AbstractContextManager[object]:
        """Set aside the caller's modes, such as autograd and autocast."""
        return nullcontext()

    def one_thread(self) -> AbstractContextManager[object]:
        """Keep the library to the calling thread, and leave the other cores to ONNX Runtime."""
        return nullcontext()
