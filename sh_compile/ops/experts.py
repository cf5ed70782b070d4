"""A linear layer whose weight is chosen for each row, as in a mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor


def grouped_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """``rows[i] @ weights[experts[i]]`` for [R, I], [E, I, O] and [R], copying no weight."""
    output = rows.new_empty(len(rows), weights.shape[2])
    chosen, counts = experts.unique(return_counts=True)
    for expert, mine in zip(chosen.tolist(), experts.argsort().split(counts.tolist()), strict=True):
        output[mine] = rows[mine] @ weights[expert]
    return output


expert_linear = torch.library.custom_op(
    "sh_compile::expert_linear", grouped_linear, mutates_args=()
)


@expert_linear.register_fake
def _(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


def gathered_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """The same with shapes that do not depend on the data, at the price of gathering weights."""
    return (rows[:, None] @ weights.index_select(0, experts))[:, 0]


EXPERT_LINEAR = torch.ops.sh_compile.expert_linear.default
