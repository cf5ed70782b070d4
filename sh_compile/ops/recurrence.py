"""Layers that carry a state of their own from token to token: convolution, Mamba, DeltaNet."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import as_node


def _recurrence(x: Tensor, cell: int, width: int, dtype: torch.dtype) -> Tensor:
    """Stands for a layer [1, T, W] -> [1, T, width] that was captured apart, for one token."""
    raise RuntimeError("a recurrent layer cannot run until a pass has given it state")


RECURRENCE = as_node(
    "recurrence", _recurrence, lambda x, _, w, dtype: x.new_empty(*x.shape[:2], w, dtype=dtype)
)


class Scan(nn.Module):
    """Runs ``cell(*inputs, *state) -> (*outputs, *new state)`` over the tokens of a step."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(
        self, real: Tensor, inputs: Sequence[Tensor], state: Sequence[Tensor]
    ) -> list[Tensor]:
        """``inputs`` and the outputs are [B * T, ...]. Padding leaves the state as it is."""
        rows, tokens = real.shape
        inputs = [x.reshape(rows, tokens, *x.shape[1:]) for x in inputs]
        outputs = []
        for t in range(tokens):
            results = self.cell(*(x[:, t].contiguous() for x in inputs), *state)
            outputs.append(results[: -len(state)])
            state = [
                torch.where(real[:, t].reshape(-1, *[1] * (old.ndim - 1)), new.to(old.dtype), old)
                for old, new in zip(state, results[-len(state) :], strict=True)
            ]
        joined = [torch.stack(each, 1).flatten(0, 1) for each in zip(*outputs, strict=True)]
        return [*joined, *state]
