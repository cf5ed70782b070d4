"""Checks token ids and attention masks as users give them."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ..runtime import Bounds, Cache, Sequence

MOST_GUESSES = 4096  # subsets of the runs of pad ids that `unmask_generated_pads` tries


def check_tokens(tokens: object, mask: object, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Check ids [batch, T] and a mask [batch, T or more]. Return int64 and bool, on the CPU."""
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
    mask = mask.cpu()
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only zeros and ones")
    mask = mask.bool()
    Bounds(vocab_size).check_ids(tokens.numpy()[mask.numpy()[:, -tokens.shape[1] :]])
    return tokens, mask


def one_cache(cache: Cache | None, past_key_values: Cache | None) -> Cache | None:
    """Return the cache that a caller has given under either of its names."""
    if cache is not None and past_key_values is not None:
        raise ValueError("give the cache once: as cache or as past_key_values")
    return past_key_values if cache is None else cache


def unpadded_rows(tokens: Tensor, mask: Tensor) -> list[np.ndarray]:
    """Return each row's real tokens."""
    return [ids[is_real] for ids, is_real in zip(tokens.numpy(), mask.numpy(), strict=True)]


def unmask_generated_pads(ids: np.ndarray, guess: np.ndarray, sequence: Sequence) -> np.ndarray:
    """Correct a mask that hides every pad id, where the model has generated some of them itself.

    Runs of pad ids are shown until the ids begin with the cached ``sequence``. If no choice of runs
    achieves that, the ``guess`` stands.
    """
    # The (start, stop) of each run of zeros in the mask.
    edges = np.flatnonzero(np.diff(guess, prepend=1, append=1)).reshape(-1, 2)
    shown_before = np.cumsum(guess)
    runs = [slice(start, stop) for start, stop in edges if shown_before[start] <= sequence.seen]
    # Real padding tends to come first, so all runs from some point on are tried before the rest.
    tails = (runs[first:] for first in range(len(runs)))
    subsets = itertools.chain.from_iterable(
        itertools.combinations(runs[::-1], size) for size in range(len(runs) + 1)
    )
    for shown_runs in itertools.chain([[]], tails, itertools.islice(subsets, MOST_GUESSES)):
        mask = guess.copy()
        for run in shown_runs:
            mask[run] = 1
        if sequence.is_prefix_of(ids[mask > 0]):
            return mask
    return guess
