"""A linear layer whose weight is chosen for each row, as in a mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import as_node

NOBODY = 2**30  # in place of the only expert: the row is not multiplied, and gets zeros


def by_expert(
    rows: Tensor, experts: Tensor, outputs: int, matmul: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Call ``matmul(its rows, expert)`` for each chosen expert, and join the results."""
    output = rows.new_empty(len(rows), outputs)
    chosen, counts = experts.unique(return_counts=True)
    for expert, mine in zip(chosen.tolist(), experts.argsort().split(counts.tolist()), strict=True):
        output[mine] = 0 if expert == NOBODY else matmul(rows[mine], expert)
    return output


def grouped_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Compute ``rows[i] @ weights[experts[i]]`` for [R, I], [E, I, O] and [R], copying no weight."""
    return by_expert(rows, experts, weights.shape[2], lambda x, expert: x @ weights[expert])


def linear_by_expert(rows: Tensor, weights: Sequence[Tensor], experts: Tensor) -> Tensor:
    """Compute ``rows[i] @ weights[experts[i]]``, where each expert has its own tensor [I, O]."""
    return grouped_linear(rows, torch.stack(list(weights)), experts)


EXPERT_LINEAR = as_node("expert_linear", grouped_linear, lambda x, w, _: x @ w[0])
# For an exporter to see whole.
LINEAR_BY_EXPERT = as_node("linear_by_expert", linear_by_expert, lambda x, w, _: x @ w[0])
