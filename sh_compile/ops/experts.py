"""A linear layer whose weight is chosen for each row, as in a mixture of experts."""

from torch import Tensor

from . import as_node


def grouped_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """``rows[i] @ weights[experts[i]]`` for [R, I], [E, I, O] and [R], copying no weight."""
    output = rows.new_empty(len(rows), weights.shape[2])
    chosen, counts = experts.unique(return_counts=True)
    for expert, mine in zip(chosen.tolist(), experts.argsort().split(counts.tolist()), strict=True):
        output[mine] = rows[mine] @ weights[expert]
    return output


def gathered_linear(rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """The same with shapes that do not depend on the data, at the price of gathering weights."""
    return (rows[:, None] @ weights.index_select(0, experts))[:, 0]


EXPERT_LINEAR = as_node("expert_linear", grouped_linear, lambda x, w, _: x @ w[0])
