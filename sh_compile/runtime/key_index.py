"""Recall's index: the keys of the retrieval heads for every token of a sequence, in four bits.

``layout/index_spec.py`` says what retrieval heads are. The graph has freed their keys and queries
of positions, so the index serves a text of any length.

    a token's key:   | width / 2 bytes | a float16 scale |

Byte i holds channel i in its low four bits, and channel i + width / 2 in its high ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from ..layout.index_spec import SCALE_BYTES, IndexSpec, key_bytes
from .append_only import AppendOnly

# Returns the features [tokens, vectors, width] of one row of a step. On a GPU it waits for them.
FetchFeatures = Callable[[], np.ndarray]

MIDDLE = 7.5  # the levels 0 to 15 stand for -7.5 to 7.5 times the scale
LARGEST_SCALE = float(np.finfo(np.float16).max)


class KeyIndex:
    """An immutable list of keys, and the queries of the step that added the newest.

    A step's features are fetched only when they are needed, so that no step waits for a GPU.
    """

    def __init__(
        self,
        spec: IndexSpec,
        earlier: AppendOnly,
        num_newest: int = 0,
        fetch_newest: FetchFeatures | None = None,
    ) -> None:
        self.spec = spec
        self._earlier = earlier
        self._num_newest = num_newest
        self._fetch_newest = fetch_newest

    @classmethod
    def of(cls, spec: IndexSpec, packed: np.ndarray | None = None) -> KeyIndex:
        """Return an empty index, or one with these bytes, as ``packed`` gave them."""
        rows = np.empty(0, np.uint8) if packed is None else packed
        return cls(spec, AppendOnly.of(rows.reshape(-1, len(spec.heads), key_bytes(spec.width))))

    def extended(self, count: int, fetch: FetchFeatures) -> KeyIndex:
        """Return the index after a step has added so many tokens."""
        return KeyIndex(self.spec, self._all, count, fetch)

    @property
    def packed(self) -> np.ndarray:
        """All keys as uint8 [tokens, heads, bytes]."""
        return self._all.array

    @property
    def newest_queries(self) -> np.ndarray:
        """The last step's queries [tokens, query heads, width]. A loaded index has none."""
        heads = len(self.spec.heads)
        if self._fetch_newest is None:
            return np.empty((0, self.spec.num_features - heads, self.spec.width), np.float32)
        return _finite(self._fetch_newest()[:, heads:])

    @property
    def nbytes(self) -> int:
        return len(self) * self.spec.token_bytes

    def scores(self, queries: np.ndarray, tokens: slice) -> np.ndarray:
        """Multiply queries [n, query heads, width] with some keys: [query heads, n, tokens]."""
        packed = self.packed[tokens]
        half = self.spec.width // 2
        by_head = _interleaved(queries.transpose(1, 0, 2))
        scores = np.empty((*by_head.shape[:2], len(packed)), np.float32)
        first = 0
        for number, head in enumerate(self.spec.heads):
            own = slice(first, first + len(head.query_heads))
            first = own.stop
            # The scale's bytes are unpacked too, since numpy is faster on whole rows.
            levels = _doubled_levels(packed[:, number])[:, : self.spec.width]
            scales = packed[:, number, half:].view(np.float16)[:, 0].astype(np.float32)
            np.matmul(by_head[own], levels.T, out=scores[own])
            scores[own] *= scales / 2
        return scores

    @functools.cached_property
    def _all(self) -> AppendOnly:
        if self._fetch_newest is None:
            return self._earlier
        return self._earlier.extended(_pack(self._fetch_newest()[:, : len(self.spec.heads)]))

    def __len__(self) -> int:
        return len(self._earlier) + self._num_newest

    def __reduce__(self) -> tuple[object, ...]:
        return KeyIndex.of, (self.spec, self.packed.copy())


def _pack(keys: np.ndarray) -> np.ndarray:
    """Quantize keys [tokens, heads, width] to uint8 [tokens, heads, bytes]."""
    keys = _finite(keys)
    largest = np.abs(keys).max(-1, keepdims=True)
    scales = np.minimum(largest / MIDDLE, LARGEST_SCALE).astype(np.float16)
    steps = np.where(scales > 0, scales, 1).astype(np.float32)
    levels = np.rint(keys / steps + MIDDLE).clip(0, 15).astype(np.uint8)
    half = keys.shape[-1] // 2
    scale_bytes = scales.view(np.uint8).reshape(*keys.shape[:2], SCALE_BYTES)
    return np.concatenate([levels[..., :half] | levels[..., half:] << 4, scale_bytes], -1)


def _doubled_levels(packed: np.ndarray) -> np.ndarray:
    """Unpack bytes [tokens, n] to floats [tokens, 2 * n] from -15 to 15, the low four bits first.

    Doubled, the levels are integers, so all but the last step work on bytes.
    """
    pairs = packed.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    levels = pairs.view(np.int8)
    levels += levels
    levels -= round(2 * MIDDLE)
    return levels.astype(np.float32)


def _interleaved(vectors: np.ndarray) -> np.ndarray:
    """Put channels in the order of a key's bits: 0, width / 2, 1, width / 2 + 1, and so on."""
    halves = vectors.reshape(*vectors.shape[:-1], 2, vectors.shape[-1] // 2)
    return halves.swapaxes(-1, -2).reshape(vectors.shape)


def _finite(vectors: np.ndarray) -> np.ndarray:
    """Zero what has overflowed in the model. One such key would spoil every later search."""
    return np.where(np.isfinite(vectors), vectors, 0)
