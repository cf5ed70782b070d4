"""What the host knows of one sequence."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import check_count
from ..layout import SINKS
from .backend import Array
from .encoder_kv import EncoderKV

if TYPE_CHECKING:
    from .cache import Cache

Pin = int | Sequence[int] | Array
NO_IDS = np.empty(0, np.int32)


def hash_tokens(tokens: np.ndarray, start: int = 0) -> int:
    """Extend a running hash. The result does not depend on how the tokens are split."""
    return zlib.crc32(tokens.astype(np.int64).tobytes(), start)


def shared_length(a: ArrayLike, b: ArrayLike) -> int:
    """Of the beginning that two texts have in common."""
    size = min(np.size(a), np.size(b))
    return int(np.append(np.asarray(a)[:size] != np.asarray(b)[:size], True).argmax())


def check_pin(pin: Pin, rows: int) -> list[int]:
    """One number for each row."""
    given: Any = pin.tolist() if hasattr(pin, "tolist") else pin
    pins = list(given) if isinstance(given, list | tuple) else [given] * rows
    if len(pins) != rows:
        raise ValueError(f"pin must be one number, or one for each of {rows} rows, not {len(pins)}")
    for count in pins:
        check_count("pin", count, least=0)
    return pins


@dataclass(frozen=True)
class Row:
    """Nothing in it is changed in place, so copies of a row share their arrays."""

    seen: int = 0  # the tokens of its text
    hash: int = 0  # of those
    position: int = 0  # of the next token, as the model will see it
    pinned: int = 0
    offset: int = 0  # of the next token's rotary position, which a picture may have moved
    logits: Array | None = field(
        default=None, compare=False
    )  # of the last token, if a caller had them
    source: EncoderKV | None = None  # in an encoder-decoder
    # With recall:
    ids: np.ndarray | None = field(default=None, compare=False)
    skipped: int = 0  # the tokens that a restart left out of the state
    recalled: tuple[int, ...] = ()  # where each span that is back starts, in the order of its slots
    checkpoint: Cache | None = field(default=None, compare=False)  # of a beginning of the text

    @property
    def taken(self) -> int:
        """The tokens that have gone into the state, which decides slots and evictions."""
        return self.seen - self.skipped

    @property
    def lead(self) -> int:
        """The first tokens, which stay through recall and restarts."""
        return max(self.pinned, SINKS)

    @property
    def text(self) -> np.ndarray:
        assert self.ids is not None
        return self.ids

    def begins(self, tokens: np.ndarray) -> bool:
        """Whether its text is the beginning of these tokens, or all of them."""
        return len(tokens) >= self.seen and hash_tokens(tokens[: self.seen]) == self.hash

    def after(self, tokens: np.ndarray) -> Row:
        """With more text."""
        if not (count := len(tokens)):
            return self
        ids = None if self.ids is None else np.concatenate([self.ids, tokens], dtype=np.int32)
        seen = self.seen + count
        position = self.position + count
        hashed = hash_tokens(tokens, self.hash)
        return replace(self, seen=seen, position=position, hash=hashed, ids=ids, logits=None)

    def reread(self, tokens: np.ndarray) -> Row:
        """With more of its own text in the state again."""
        return replace(
            self, position=self.position + len(tokens), skipped=self.skipped - len(tokens)
        )

    def emptied(self) -> Row:
        """Without a text, but with its pin and its source."""
        return Row(pinned=self.pinned, source=self.source, ids=None if self.ids is None else NO_IDS)
