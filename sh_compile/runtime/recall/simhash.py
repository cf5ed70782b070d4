"""What recall knows of a model's token ids, without a tokenizer."""

import functools
from collections.abc import Sequence

import numpy as np

BITS = 512  # of a token's signature
# Cosines. The lower is four standard errors above what unrelated signatures give.
UNLIKE = 0.3
SAME = 0.7


class SimHashTable:
    """Which ids are alike, and which end a message.

    ``signatures`` [vocabulary, BITS / 8] has the signs of each embedding's random projections. The
    share of bits in which two differ estimates their angle. A token whose signature is all zeros is
    like itself alone.
    """

    def __init__(self, signatures: np.ndarray, message_ends: Sequence[int]) -> None:
        self.signatures = signatures
        self.message_ends = tuple(message_ends)
        words = signatures.view(np.uint64).T.copy()
        self.alike = functools.lru_cache(4096)(functools.partial(_alike, words))


def _alike(words: np.ndarray, token: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids that are like a token, itself among them, and how much, up to 1."""
    if not words[:, token].any():
        return np.array([token]), np.ones(1, np.float32)
    differing = np.bitwise_count(words ^ words[:, token, None]).sum(0, np.uint16)
    ids = np.flatnonzero(differing < BITS * np.arccos(UNLIKE) / np.pi)
    cosines = np.cos(np.pi / BITS * differing[ids])
    degrees = 0.8 * np.minimum((cosines - UNLIKE) / (SAME - UNLIKE), 1)
    return ids, np.where(ids == token, 1, degrees).astype(np.float32)
