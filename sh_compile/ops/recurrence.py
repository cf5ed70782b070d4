"""Layers that carry a state of their own from token to token: convolution, Mamba, DeltaNet.

A *cell* is such a layer's graph for one token of each row.
"""

import torch
from torch import Tensor, nn

from . import as_node
from .loops import Tensors, scan


def _recurrence(x: Tensor, cell: int, width: int, dtype: torch.dtype) -> Tensor:
    """Stand for a layer [1, T, W] -> [1, T, width] that was captured apart, for one token."""
    raise RuntimeError("a recurrent layer cannot run until a pass has given it state")


RECURRENCE = as_node(
    "recurrence", _recurrence, lambda x, _, w, dtype: x.new_empty(*x.shape[:2], w, dtype=dtype)
)


class Scan(nn.Module):
    """Runs ``cell(*inputs, *state) -> (*outputs, *new state)`` over the tokens of a step."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, real: Tensor, inputs: Tensors, state: Tensors) -> list[Tensor]:
        """Return the outputs, then the new state. ``inputs`` and the outputs are [B * T, ...].

        ``real`` [B, T] is false for padding tokens, which leave the state as it is.
        """
        by_time = [x.reshape(*real.shape, *x.shape[1:]).transpose(0, 1) for x in inputs]
        state, outputs = scan(self._take_token, state, [real.transpose(0, 1), *by_time])
        return [*(x.transpose(0, 1).flatten(0, 1) for x in outputs), *state]

    def _take_token(self, state: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        real, *inputs = items
        results = self.cell(*inputs, *state)
        kept = []
        for old, new in zip(state, results[-len(state) :], strict=True):
            by_row = (-1,) + (1,) * (old.ndim - 1)
            kept.append(torch.where(real.reshape(by_row), new.to(old.dtype), old))
        return kept, results[: -len(state)]
