"""Where a step's tokens stand, and how they are written into a cache's slots.

A *step* is one run of the graph on some tokens of each row, and a *slot* is the place of one key
and value in a head. A head's *budget* is its number of slots, and an eviction frees ``chunk`` of
them. A *ring* is a cache for a sliding window that fits the budget: it overwrites its oldest slot.
``layout/signature.py`` explains ``tokens`` [B, T], and ``seen``, ``start`` and ``count`` [B].
"""

import torch
from torch import Tensor

from ..runtime import schedule
from . import as_node


def real_tokens(tokens: Tensor, count: Tensor) -> Tensor:
    """Tell real tokens from padding: [B, T]."""
    return torch.arange(tokens.shape[1], device=tokens.device) < count[:, None]


def token_positions(real: Tensor, start: Tensor) -> Tensor:
    """Give each token [B, T] its position. Padding stands at 0, which every position table has."""
    return torch.where(real, start[:, None] + torch.arange(real.shape[1], device=real.device), 0)


def _next_slot(seen: Tensor, slots: int, chunk: int) -> Tensor:
    """Find a row's next slot. A step gets fewer slots than the budget only if its tokens fit."""
    return schedule.next_slot(seen, slots, chunk).clamp_min(0)


def gapless_positions(seen: Tensor, start: Tensor, state: Tensor, chunk: int) -> Tensor:
    """Compute the slots' positions [B, 1, S] as if only the oldest tokens had been evicted.

    Slots are in order of age, so a causal mask comes out as it would from the true positions. But
    it is the same for all heads and layers, and is computed once.
    """
    skipped = start - _next_slot(seen, state.shape[2], chunk)
    return (skipped[:, None] + torch.arange(state.shape[2], device=seen.device))[:, None]


def slot_index(real: Tensor, seen: Tensor, state: Tensor, chunk: int) -> Tensor:
    """Find the (row, head, slot) that each token is written to: [N, H, 3].

    Tokens fill the slots in order, and then reuse the last ``chunk``, which eviction frees. A ring
    reuses all of them. Padding wraps around, so no two columns of a row name the same slot.
    """
    rows, tokens = real.shape
    _, heads, slots, _ = state.shape
    first = _next_slot(seen, slots, chunk)
    slot = (first[:, None] + torch.arange(tokens, device=real.device))[:, :, None]
    slot = torch.where(slot < slots, slot, slot - slots)
    row = torch.arange(rows, device=real.device)[:, None, None]
    head = torch.arange(heads, device=real.device)
    return torch.stack([i.expand(rows, tokens, heads) for i in (row, head, slot)], -1).flatten(0, 1)


def read_slots(state: Tensor, index: Tensor) -> Tensor:
    """Read the slots [N, H, W] that ``index`` names from a state tensor [B, H, S, W]."""
    return state[index.unbind(-1)]


def entries(new: Tensor, old: Tensor, real: Tensor) -> Tensor:
    """Choose what to write, [N, H, W]: ``new`` for real tokens, and ``old`` for padding."""
    return torch.where(real.reshape(-1, 1, 1), new.to(old.dtype), old)


def as_slots(x: Tensor, real: Tensor) -> Tensor:
    """View a step's tokens [N, H, W] as a run of slots [B, H, T, W]."""
    return x.reshape(*real.shape, *x.shape[1:]).transpose(1, 2)


def write_slots(state: Tensor, index: Tensor, new: Tensor) -> Tensor:
    return state.index_put(index.unbind(-1), new)


def write_slots_(state: Tensor, index: Tensor, new: Tensor) -> None:
    state.index_put_(index.unbind(-1), new)


def ring_positions(
    real: Tensor, seen: Tensor, start: Tensor, count: Tensor, state: Tensor, size: int
) -> Tensor:
    """Compute a ring's positions after a step, then those that it displaced: [B, 1, S + T].

    The step's earlier queries may still see what its later tokens overwrote.
    """
    end = (seen + count)[:, None]
    slot = torch.arange(state.shape[2], device=real.device)
    in_ring = torch.where(slot < end, end - 1 - (end - 1 - slot).abs() % size, end)
    displaced = token_positions(real, seen) - size
    numbers = torch.cat([in_ring, torch.where(displaced >= 0, displaced, end)], 1)
    return (numbers + (start - seen)[:, None])[:, None].int()


def running_sum(x: Tensor, total: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Sum ``x`` [N, W] cumulatively along time from ``total`` [B, W]. Also return the new total."""
    rows, tokens = real.shape
    each = x.reshape(rows, tokens, x.shape[1]).to(total.dtype)
    terms = torch.where(real[..., None], each, 0)
    sums = torch.where(real[..., None], total[:, None] + terms.cumsum(1), each)  # padding is first
    return sums.reshape(rows * tokens, x.shape[1]), total + terms.sum(1)


SCATTER_SLOTS = as_node("scatter_slots", write_slots)  # one operator, for the ONNX exporter
