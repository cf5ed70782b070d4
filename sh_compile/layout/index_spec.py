"""Which attention heads recall searches with, and how much memory their keys may take.

A *retrieval head* is an attention head that finds earlier text which is like the text at hand (Wu
et al., 2024). Recall keeps the keys of a few such heads for every token, evicted or not, in four
bits. That is the *index*. The model's own queries then search it.

A step gives both as its *features* [tokens, vectors, width]: first a key for each KV head, and then
the queries of each head's query heads in turn.
"""

from collections.abc import Iterable
from dataclasses import dataclass

FEATURES = "features"  # the name of that output of a step
ID_BYTES = 4
SCALE_BYTES = 2
# A token's id and its keys in the index take at most this share of what the token would take in a
# float16 cache, or LEAST_ALLOWANCE bytes if that is more.
SHARE_OF_FULL_CACHE = 1 / 200
LEAST_ALLOWANCE = 16


@dataclass(frozen=True)
class RetrievalHead:
    """A KV head, and those of its query heads that retrieve."""

    site: int  # the number of the attention in the graph
    kv_head: int  # among all of the site's KV heads, also in a sharded model
    query_heads: tuple[int, ...]  # among those that share the KV head


@dataclass(frozen=True)
class IndexSpec:
    """The heads whose keys make up the index. All have the same, even, width."""

    heads: tuple[RetrievalHead, ...]
    width: int

    @property
    def token_bytes(self) -> int:
        return len(self.heads) * key_bytes(self.width)

    @property
    def num_features(self) -> int:
        return sum(1 + len(head.query_heads) for head in self.heads)


def key_bytes(width: int) -> int:
    """Return what one key takes in the index: four bits for each channel, and a scale."""
    return width // 2 + SCALE_BYTES


def index_allowance(channels: Iterable[int]) -> int:
    """Return the bytes that a token may take in the index, given its channels in each layer."""
    float16_bytes = 2 * sum(channels)
    return max(int(float16_bytes * SHARE_OF_FULL_CACHE), LEAST_ALLOWANCE) - ID_BYTES
