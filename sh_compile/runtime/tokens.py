"""The token ids of a sequence, in a list that is cheap to extend and to copy.

Most tokens are ids of the vocabulary. One that came as an embedding, as an image's do, is passed
around as a content hash (see ``embeddings.py``), and is remembered as ``NO_ID``. So are the tokens
of a cache that was loaded from a file without ids.
"""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import ArrayLike

from .append_only import AppendOnly

NO_ID = -1
FIRST_CONTENT_HASH = 2**62  # above every id
NO_TOKENS = np.empty(0, np.int64)


def hash_tokens(tokens: np.ndarray, start: int = 0) -> int:
    """Extend a running CRC-32 by some tokens. The result does not depend on how they are split."""
    return zlib.crc32(tokens.astype(np.int64).tobytes(), start)


def occurrences(tokens: np.ndarray, text: np.ndarray) -> np.ndarray:
    """Return the indices at which a text has these tokens in a row."""
    starts = np.flatnonzero(text[: max(len(text) - len(tokens) + 1, 0)] == tokens[0])
    return starts[(text[starts[:, None] + np.arange(len(tokens))] == tokens).all(1)]


def shared_length(a: ArrayLike, b: ArrayLike) -> int:
    """Return the length of the longest common prefix of two lists of tokens."""
    size = min(np.size(a), np.size(b))
    differs = np.asarray(a)[:size] != np.asarray(b)[:size]
    return int(differs.argmax()) if differs.any() else size


def has_id(tokens: np.ndarray) -> np.ndarray:
    """Return a mask that is false for content hashes and for ``NO_ID``."""
    return (tokens >= 0) & (tokens < FIRST_CONTENT_HASH)


class TokenIds:
    """An immutable list of ids. Extending it takes time for the new ids alone, amortized."""

    def __init__(self, ids: AppendOnly | None = None, missing: int = 0) -> None:
        self._ids = AppendOnly.of(np.empty(0, np.int32)) if ids is None else ids
        self.missing = missing  # how many entries are NO_ID

    @classmethod
    def of(cls, tokens: np.ndarray) -> TokenIds:
        return cls().extended(tokens)

    @property
    def array(self) -> np.ndarray:
        """The ids as int32. It is a view, and must not be written to."""
        return self._ids.array

    def extended(self, tokens: np.ndarray) -> TokenIds:
        known = has_id(tokens)
        ids = np.where(known, tokens, NO_ID).astype(np.int32)
        return TokenIds(self._ids.extended(ids), self.missing + int(np.count_nonzero(~known)))

    def __len__(self) -> int:
        return len(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenIds) and np.array_equal(self.array, other.array)

    def __reduce__(self) -> tuple[object, ...]:
        return TokenIds.of, (self.array.copy(),)

    def __repr__(self) -> str:
        return f"TokenIds({self.array})"
