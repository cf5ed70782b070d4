"""The previous token's value, from which shifts and short convolutions along time are built."""

import torch
from torch import Tensor


def previous(x: Tensor) -> Tensor:
    """Shift a whole sequence [T, W] one token later, with zeros for the first."""
    return torch.cat([torch.zeros_like(x[:1]), x[:-1]])


def carry_previous(x: Tensor, last: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Shift a step's ``x`` [N, W] one token later, after each row's ``last`` [B, W].

    Also returns each row's last real token, for the next step.
    """
    rows, tokens = real.shape
    joined = torch.cat([last[:, None], x.reshape(rows, tokens, x.shape[1])], 1)
    newest = real.long().sum(1)[:, None, None].expand(rows, 1, x.shape[1])
    return joined[:, :tokens].reshape(rows * tokens, x.shape[1]), joined.gather(1, newest)[:, 0]
