"""A linear layer whose weight is chosen for each row, as in a mixture of experts."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import as_node

NOBODY = 2**30  # the expert number of a row that no expert is to multiply: its result is zeros


def by_expert(
    rows: Tensor,
    experts: Tensor,
    matmul: Callable[[Tensor, int], Tensor],
    *,
    count: int,
    outputs: int,
) -> Tensor:
    """Give each of the rows [R, I] to its expert, and join the results [R, outputs].

    ``matmul(rows, expert)`` multiplies by the weight of one of the ``count`` experts.
    """
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        # A CUDA graph cannot ask which experts were chosen, so each one multiplies all rows.
        output = rows.new_zeros(len(rows), outputs)
        for expert in range(count):
            output = torch.where(experts[:, None] == expert, matmul(rows, expert), output)
        return output
    output = rows.new_empty(len(rows), outputs)
    chosen, sizes = torch.stack(experts.long().unique(return_counts=True)).tolist()
    for expert, row_numbers in zip(chosen, experts.argsort().split(sizes), strict=True):
        output[row_numbers] = 0 if expert == NOBODY else matmul(rows[row_numbers], expert)
    return output


def grouped_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Compute ``rows[i] @ weights[experts[i]]`` from [R, I], [E, I, O] and [R]."""

    def matmul(x: Tensor, expert: int) -> Tensor:
        return x @ weights[expert]

    return by_expert(rows, experts, matmul, count=len(weights), outputs=weights.shape[2])


def linear_by_expert(rows: Tensor, weights: Sequence[Tensor], experts: Tensor) -> Tensor:
    """Compute ``rows[i] @ weights[experts[i]]``, where each expert has its own tensor [I, O]."""
    return grouped_linear(rows, torch.stack(list(weights)), experts)


EXPERT_LINEAR = as_node("expert_linear", grouped_linear, lambda x, w, _: x @ w[0])
# One operator, so that the ONNX exporter can translate it as a whole.
LINEAR_BY_EXPERT = as_node("linear_by_expert", linear_by_expert, lambda x, w, _: x @ w[0])
