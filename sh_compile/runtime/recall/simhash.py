"""Which token ids are alike, such as " Paris" and "paris", by the model's own embeddings."""

import functools

import numpy as np

BITS = 512  # of a token's SimHash
# Tokens are related from the first cosine on, and count as much as they ever can at the second.
# The first is four standard errors above what the SimHashes of unrelated tokens give.
UNLIKE = 0.3
SAME = 0.7
MOST_SIMILAR = 0.8  # what another token's match is worth at most, where the token's own is 1
KEPT_TOKENS = 1024  # whose similar ids are remembered; each has a few kilobytes of them


class SimHashTable:
    """A SimHash of each token's embedding: the signs of ``BITS`` random projections of it.

    The share of bits in which two hashes differ estimates the angle between the embeddings. A token
    whose hash is all zeros is like itself alone.
    """

    def __init__(self, simhashes: np.ndarray) -> None:
        """``simhashes`` is uint8 [vocabulary, BITS / 8]."""
        self.simhashes = simhashes
        words = simhashes.view(np.uint64).T.copy()
        self.similar = functools.lru_cache(KEPT_TOKENS)(functools.partial(_similar, words))

    @property
    def vocab_size(self) -> int:
        return len(self.simhashes)


def _similar(words: np.ndarray, token: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids that are like a token, itself among them, and their similarities up to 1.

    ``words`` holds the SimHashes as uint64 [BITS / 64, vocabulary].
    """
    if not words[:, token].any():
        return np.array([token]), np.ones(1, np.float32)
    differing_bits = np.bitwise_count(words ^ words[:, token, None]).sum(0, np.uint16)
    ids = np.flatnonzero(differing_bits < BITS * np.arccos(UNLIKE) / np.pi)
    cosines = np.cos(np.pi / BITS * differing_bits[ids])
    similarities = MOST_SIMILAR * np.minimum((cosines - UNLIKE) / (SAME - UNLIKE), 1)
    return ids, np.where(ids == token, 1, similarities).astype(np.float32)
