"""One text in a cache: its token ids, its position, its pin, and what recall has done with it.

*Recall* prefills *spans* of evicted text again, and *restarts* a sequence from position 0 at the
model's position limit. A token has no id if it came as an embedding; see ``tokens.py``.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..layout import SINKS, Layout
from ..layout.index_spec import IndexSpec
from .device import Array
from .encoder_kv import EncoderKV
from .key_index import FetchFeatures, KeyIndex
from .storage import KVStorage
from .tokens import TokenIds, hash_tokens, shared_length


class Span(NamedTuple):
    """A run of a sequence's tokens that is recalled. All have the length ``layout.recall.span``."""

    start: int  # its index in the text
    bias: float = 0.0  # is added to every query's scores for its tokens


@dataclass(frozen=True)
class Features:
    """The keys and queries of the retrieval heads, for one row's tokens of a step."""

    spec: IndexSpec
    fetch: FetchFeatures

    def of_tokens(self, start: int, stop: int) -> Features:
        return Features(self.spec, lambda: self.fetch()[start:stop])


@dataclass(frozen=True)
class Checkpoint:
    """A copy of a sequence and of its row of the cache, from which it can be prefilled again."""

    sequence: Sequence
    storage: KVStorage  # of one row


@dataclass(frozen=True)
class Sequence:
    """All that the CPU knows of one row of a cache. It is immutable, so copies share it."""

    ids: TokenIds = field(default_factory=TokenIds)  # every token so far, evicted or not
    hash: int = 0  # of those tokens; it also covers the ones that have no id
    position: int = 0  # of the next token, as the model will see it
    pinned: int = 0  # so many first tokens are never evicted
    rope_offset: int = 0  # added to the next token's rotary position, which an image may move
    encoder_kv: EncoderKV | None = None  # in an encoder-decoder
    skipped: int = 0  # the tokens that a restart at the position limit has left out of the cache
    recalled: tuple[Span, ...] = ()  # in the order of their slots
    index: KeyIndex | None = field(default=None, compare=False)  # by which recall searches
    last_logits: Array | None = field(default=None, compare=False)  # if a caller asked for them
    checkpoint: Checkpoint | None = field(default=None, compare=False)  # at a prefix of the text

    @property
    def seen(self) -> int:
        """The number of tokens in the text."""
        return len(self.ids)

    @property
    def num_cached(self) -> int:
        """The tokens that have been written to the cache, evicted ones included.

        This count decides the next token's slot, and when the row evicts.
        """
        return self.seen - self.skipped

    @property
    def num_leading(self) -> int:
        """How many first tokens recall and restarts keep: the pinned ones, or attention sinks."""
        return max(self.pinned, SINKS)

    def is_prefix_of(self, tokens: np.ndarray) -> bool:
        """Whether ``tokens`` begins with the whole text. Tokens without ids count by the hash."""
        if not self.ids.missing:
            return shared_length(self.ids.array, tokens) == self.seen
        return len(tokens) >= self.seen and hash_tokens(tokens[: self.seen]) == self.hash

    def shared_length(self, tokens: np.ndarray) -> int:
        """Return how many first tokens the text is known to have in common with ``tokens``."""
        if self.ids.missing and self.is_prefix_of(tokens):
            return self.seen
        return shared_length(self.ids.array, tokens)

    def index_for(self, spec: IndexSpec) -> KeyIndex | None:
        """Return the index if it has these heads' keys for every token.

        It has not if a model without these heads has added tokens, as an earlier release did.
        """
        if not self.seen:
            return KeyIndex.of(spec)
        if self.index is None or self.index.spec != spec or len(self.index) != self.seen:
            return None
        return self.index

    def recalled_ranges(self, span_length: int) -> list[tuple[int, int]]:
        """Return the (start, stop) of the recalled spans in order, and join those that touch."""
        return join_ranges((span.start, span.start + span_length) for span in self.recalled)

    def extended(self, tokens: np.ndarray, features: Features | None = None) -> Sequence:
        """Return the sequence after a step has added new tokens to it."""
        if not len(tokens):
            return self
        index = None
        if features is not None and (earlier := self.index_for(features.spec)) is not None:
            index = earlier.extended(len(tokens), features.fetch)
        return replace(
            self,
            ids=self.ids.extended(tokens),
            hash=hash_tokens(tokens, self.hash),
            position=self.position + len(tokens),
            index=index,
            last_logits=None,
        )

    def refilled(self, tokens: np.ndarray, features: Features | None = None) -> Sequence:
        """Return the sequence after a restart has written some of its own tokens again."""
        count = len(tokens)
        return replace(self, position=self.position + count, skipped=self.skipped - count)

    def emptied(self) -> Sequence:
        """Return a sequence without tokens that has the same pin and encoder input."""
        return Sequence(pinned=self.pinned, encoder_kv=self.encoder_kv)


def join_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sort (start, stop) pairs, and join those that touch or overlap."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def recall_mismatch(sequences: Iterable[Sequence], made_with: Layout, ours: Layout) -> str | None:
    """Return why a model cannot go on from sequences that were made with another recall, or None.

    Other settings of recall do no harm if no sequence has recalled a span or restarted.
    """
    if not any(x.recalled or x.skipped for x in sequences) or ours.holds_spans_of(made_with):
        return None
    return f"another recall: {made_with.recall or False}, not {ours.recall or False}"
