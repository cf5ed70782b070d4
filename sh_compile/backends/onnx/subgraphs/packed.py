"""Attention among the patches of several images or windows, which lie in one sequence.

transformers either loops over them in Python, which no graph can hold, or leaves them to a flash
kernel. ``_attend`` takes that kernel's place, and pads each image or window to the longest.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

NAME = "sh_compile_flash"


def use_packed_attention(module: nn.Module) -> None:
    """Make the module, which must be our own copy, use the attention of this file."""
    AttentionInterface.register(NAME, _attend)
    for config in (getattr(part, "config", None) for part in module.modules()):
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation_internal = NAME


def _attend(
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend within each segment: three tensors [1, H, N, D] give one [1, N, H, D].

    Segment i runs from ``cu_seq_lens_q[i]`` to ``cu_seq_lens_q[i + 1]``.
    """
    starts = cu_seq_lens_q[:-1].long()
    ends = cu_seq_lens_q[1:].long()
    longest = (ends - starts).max().item()
    torch._check(longest > 0)
    places = starts[:, None] + torch.arange(longest)  # [segments, longest]
    is_real = places < ends[:, None]
    q, k, v = (x[0][:, places * is_real] for x in (query, keys, values))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    scores = (q @ k.mT * scaling).masked_fill(~is_real[:, None], -torch.inf)
    at = torch.arange(query.shape[2])
    segment = (at[:, None] >= ends).sum(1)
    padded = (scores.softmax(-1) @ v).permute(1, 2, 0, 3)
    return padded[segment, at - starts[segment]][None], None
