"""A loop that an exporter can keep as a loop, where tracing would unroll it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

Tensors = Sequence[Tensor]
Body = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # state, items -> new state, results


@wrap_torch_function(lambda body, state, sequences: (*state, *sequences))
def scan(body: Body, state: Tensors, sequences: Tensors) -> tuple[Tensors, Tensors]:
    """Run the body along the sequences' first dimension. Return the last state and all results."""
    results = []
    for items in zip(*sequences, strict=True):
        state, new = body(state, [x.contiguous() for x in items])
        results.append(new)
    return state, [torch.stack(each) for each in zip(*results, strict=True)]


def in_blocks(function: Callable[[Tensor], Tensor], numbers: Tensor, size: int) -> Tensor:
    """Compute ``function(numbers)``, [n] -> [H, n], for at most ``size`` numbers at a time."""
    count = len(numbers)
    if count <= size:
        return function(numbers)
    # The last block is filled up with the first numbers, whose second results are cut off below.
    blocks = torch.cat([numbers, numbers[: -count % size]]).reshape(-1, size)
    _, (results,) = scan(lambda _, items: ([], [function(items[0])]), [], [blocks])
    return results.transpose(0, 1).flatten(1)[:, :count]
