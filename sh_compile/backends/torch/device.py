"""Keeps a cache's tensors in torch, on any of its devices."""

import contextlib
import functools
import math
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from ...kernels import source_digest
from ...runtime import Array, Device
from .default_device import without_default_device


class TorchDevice(Device):
    """The runtime's ``Device`` for torch tensors."""

    library = "torch"
    xp = torch

    def __init__(self, device: torch.device | str) -> None:
        self.type = torch.device(device).type
        if self.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"{device} needs a GPU that torch can use, to hold the cache")
        self.name = str(torch.empty(0, device=device).device)  # with its index, as in "cuda:0"

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.name)

    def view(self, memory: Tensor, shape: Sequence[int]) -> Tensor:
        # Not a view to autograd: a compiler that sees a base tensor would update all of that.
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        return memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, strides)

    def slice(self, memory: Tensor, start: int, stop: int) -> Tensor:
        part = memory.untyped_storage()[start * memory.itemsize : stop * memory.itemsize]
        return memory.new_empty(0).set_(part)

    def array(self, values: Array) -> Tensor:
        if isinstance(values, np.ndarray):
            # CUDA has staged pageable memory when this returns, so the caller may reuse it.
            is_cuda = self.type == "cuda"
            return torch.from_numpy(values).to(self.name, non_blocking=is_cuda, copy=True)
        return values.to(self.name, copy=True)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype), copy=True)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def start_download(self, array: Tensor) -> Callable[[], np.ndarray]:
        if not array.is_cuda:
            return super().start_download(array)
        pinned = torch.empty(array.shape, dtype=array.dtype, device="cpu").pin_memory()
        pinned.copy_(array, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record(torch.cuda.current_stream(array.device))

        def result() -> np.ndarray:
            if not copied.query():
                copied.synchronize()
            return self.to_numpy(pinned)

        return result

    def for_sampling(self) -> Device:
        """Return the device to sample on: this one if it is CUDA, or else numpy's.

        On a CPU numpy is the faster, and some other devices lack float64.
        """
        return self if self.type == "cuda" else Device()

    def sort(self, array: Tensor) -> Tensor:
        return array.sort(dim=1).values

    def largest(self, array: Tensor, count: int) -> Tensor:
        return array.topk(count, dim=1).values

    def arg_largest(self, vector: Tensor, count: int) -> Tensor:
        return vector.topk(min(count, len(vector))).indices

    def bytes_of(self, array: Tensor) -> memoryview:
        if not array.numel():
            return memoryview(b"")
        return self.to_numpy(array.flatten().view(torch.uint8)).data

    def save(self, arrays: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
        whole = {  # safetensors takes only tensors that fill their storage
            name: x if x.nbytes == x.untyped_storage().nbytes() else x.clone()
            for name, x in arrays.items()
        }
        safetensors.torch.save_file(whole, path, metadata)

    def address(self, array: Tensor) -> int:
        return array.data_ptr()

    def wait(self) -> None:
        if self.type == "cuda":
            torch.cuda.current_stream(self.name).synchronize()

    def plain_mode(self) -> AbstractContextManager[object]:
        return plain_mode(self.type)

    def one_thread(self) -> AbstractContextManager[object]:
        torch.get_num_threads()  # makes torch set up this thread now, and not undo the limit later
        return _openmp().limit(limits=1)


@contextmanager
def plain_mode(*device_types: str) -> Iterator[None]:
    """Turn off autograd, autocast, the default device and inference mode, within the context.

    Tensors that are made in inference mode could not be updated outside it.
    """
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as modes:
        modes.enter_context(without_default_device())
        for kind in filter(torch.is_autocast_enabled, device_types):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def machine() -> dict[str, str]:
    """Describe all that must be the same on another machine for native code to run there."""
    features = (name for name, has in torch.cpu.get_capabilities().items() if has is True)
    processor = " ".join([platform.machine(), *sorted(features)])
    versions = {"torch": str(torch.__version__), "set of kernels": source_digest()}
    return versions | {"system": sys.platform, "processor": processor}


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
