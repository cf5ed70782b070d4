"""Token ids and masks as users give them."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..runtime import Bounds, hash_tokens
from ..runtime.row import Row

MOST_GUESSES = 4096
IGNORED = -100  # a label, as in torch and transformers


def check_tokens(tokens: object, mask: object, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Token ids [B, T] and a mask [B, T or more], checked, as int64 and bool on the CPU."""
    if not isinstance(tokens, Tensor) or tokens.ndim != 2:
        found = list(tokens.shape) if isinstance(tokens, Tensor) else type(tokens).__name__
        raise ValueError(f"input_ids must be a tensor of shape [batch, tokens], not {found}")
    if not tokens.numel():
        raise ValueError("the prompt is empty: input_ids needs at least one token")
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ValueError(f"input_ids must hold integers, not {tokens.dtype}")
    tokens = tokens.cpu().long()
    if mask is None:
        mask = torch.ones_like(tokens, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != len(tokens):
        raise ValueError(f"attention_mask must be a tensor of shape {list(tokens.shape)}")
    if mask.shape[1] < tokens.shape[1]:
        raise ValueError(f"attention_mask is shorter than input_ids, {list(tokens.shape)}")
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only zeros and ones")
    mask = mask.cpu().bool()
    Bounds(vocab_size).check_ids(tokens.numpy()[mask.numpy()[:, -tokens.shape[1] :]])
    return tokens, mask


def next_labels(labels: object, mask: Tensor, vocab_size: int) -> Tensor:
    """For each real token, the label of its row's next real one; elsewhere ``IGNORED``."""
    if not isinstance(labels, Tensor) or labels.shape != mask.shape or labels.is_floating_point():
        raise ValueError(f"labels must be a tensor of integers of shape {list(mask.shape)}")
    targets = torch.full(mask.shape, IGNORED)
    for target, row, shown in zip(targets, labels.cpu().long(), mask, strict=True):
        places = shown.nonzero()[:, 0]
        target[places[:-1]] = row[places[1:]]
    Bounds(vocab_size).check_ids(targets[targets != IGNORED].numpy())
    return targets


def real_rows(tokens: Tensor, mask: Tensor) -> list[np.ndarray]:
    """Each row's ids without its padding."""
    return [ids[shown] for ids, shown in zip(tokens.numpy(), mask.numpy(), strict=True)]


def mask_as_seen(ids: np.ndarray, guess: np.ndarray, row: Row) -> np.ndarray:
    """A mask that was guessed from pad ids, with the runs of them shown that a row has taken in."""
    edges = np.flatnonzero(np.diff(guess, prepend=1, append=1)).reshape(-1, 2)
    shown_before = np.cumsum(guess)
    runs = [slice(a, b) for a, b in edges if shown_before[a] <= row.seen]
    choices = (c for n in range(len(runs) + 1) for c in itertools.combinations(runs[::-1], n))
    all_later = (runs[first:] for first in range(len(runs)))
    for chosen in itertools.chain([[]], all_later, itertools.islice(choices, MOST_GUESSES)):
        mask = guess.copy()
        for run in chosen:
            mask[run] = 1
        if mask.sum() >= row.seen and hash_tokens(ids[mask > 0][: row.seen]) == row.hash:
            return mask
    return guess
