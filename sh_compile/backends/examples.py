"""Small inputs on which a step graph can be run or traced."""

from __future__ import annotations

import torch
from torch import Tensor

from ..cache.layout import Layout


def example_step(
    layout: Layout, device: torch.device, rows: int, tokens: int, slots: int
) -> list[Tensor]:
    """The first step of ``rows`` sequences, with up to ``tokens`` tokens and ``slots`` slots."""
    tokens = min(tokens, layout.longest_step)
    ids = torch.zeros(rows, tokens, dtype=torch.int64)
    inputs = [ids, ids[:, 0].clone(), ids[:, 0] + tokens, torch.arange(rows * tokens)]
    for t in layout.tensors:
        shape = (
            t.shape if t in layout.carried else (t.shape[0], min(slots, t.shape[1]), *t.shape[2:])
        )
        inputs.append(torch.zeros(rows, *shape, dtype=t.torch_dtype))
    return [x.to(device) for x in inputs]
