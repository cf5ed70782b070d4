"""State in torch tensors, on any of torch's devices."""

import contextlib
import functools
import math
import platform
import sys
from collections.abc import Iterator, Sequence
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
    library = "torch"

    def __init__(self, device: torch.device | str) -> None:
        self.name = str(device)
        self.type = torch.device(device).type
        if self.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"{device} needs a GPU that torch can use, to hold the cache")

    def empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.name)

    def view(self, memory: Tensor, shape: Sequence[int]) -> Tensor:
        # Not a view to autograd: a compiler that sees a base tensor would update all of that.
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        return memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, strides)

    def part(self, memory: Tensor, start: int, stop: int) -> Tensor:
        part = memory.untyped_storage()[start * memory.itemsize : stop * memory.itemsize]
        return memory.new_empty(0).set_(part)

    def array(self, values: Array) -> Tensor:
        return torch.as_tensor(values).to(self.name, copy=True)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    def bytes_of(self, array: Tensor) -> memoryview:
        return (
            self.to_numpy(array.flatten().view(torch.uint8)).data
            if array.numel()
            else memoryview(b"")
        )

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
    """Without autograd or autocast, and out of inference mode, whose tensors work only there."""
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as modes:
        modes.enter_context(without_default_device())
        for kind in filter(torch.is_autocast_enabled, device_types):
            modes.enter_context(torch.autocast(kind, enabled=False))
        yield


def machine() -> dict[str, str]:
    """All that must be the same for native code to run here too."""
    features = (name for name, has in torch.cpu.get_capabilities().items() if has is True)
    processor = " ".join([platform.machine(), *sorted(features)])
    versions = {"torch": str(torch.__version__), "set of kernels": source_digest()}
    return versions | {"system": sys.platform, "processor": processor}


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
