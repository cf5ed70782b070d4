"""Decode steps as CUDA graphs."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


class CapturedStep:
    """One step, for fixed shapes and fixed addresses of the state."""

    def __init__(
        self, step: Callable[..., Tensor], inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> None:
        device = state[0].device
        # All zeros is a step of padding alone, which leaves the state as it is.
        self.inputs = [torch.zeros_like(x, device=device) for x in inputs]
        self.graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with _CAPTURING, torch.cuda.device(device):
            with torch.cuda.stream(side):  # compiling and autotuning must not be captured
                step(*self.inputs, *state)
            with torch.cuda.graph(self.graph, stream=side, capture_error_mode="thread_local"):
                self.logits = step(*self.inputs, *state)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for buffer, x in zip(self.inputs, inputs, strict=True):
            buffer.copy_(x, non_blocking=True)
        self.graph.replay()
        return self.logits
