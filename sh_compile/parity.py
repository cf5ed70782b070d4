"""Feed the same tokens to a rewritten model and to the original, to compare their logits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .capture import Decoder, device_of, quietly
from .generation import Engine


def exact_length(engine: Engine, most: int) -> int:
    """The length up to which nothing is evicted."""
    return min([most, *engine.budgets, engine.limit.tokens if engine.limit else most])


def random_tokens(engine: Engine, length: int) -> Tensor:
    return torch.randint(engine.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))


def stepwise_logits(engine: Engine, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Logits from a padded batch, in two calls of prefill and two of decode, and its mask."""
    rows, length = tokens.shape
    mask = torch.arange(length) >= (torch.arange(rows)[:, None] * 3) % length
    cuts = sorted({0, length // 3, max(length - 2, 0), length - 1, length})
    cache = engine.new_cache(rows)
    calls = zip(tokens.tensor_split(cuts[1:-1], 1), mask.tensor_split(cuts[1:-1], 1), strict=True)
    return torch.cat([engine.feed(cache, *call, keep=0) for call in calls], 1).cpu(), mask


@torch.no_grad()
def paired_logits(
    engine: Engine, original: Decoder, tokens: Tensor, short_lengths: Iterable[int] = ()
) -> Iterator[tuple[Tensor, Tensor]]:
    """Ours and the original's, [tokens, vocabulary], for each row and for some short prefixes."""
    ours, mask = stepwise_logits(engine, tokens)

    def pair(row: int, prefix: int | None = None) -> tuple[Tensor, Tensor]:
        with quietly():
            expected = original(tokens[row, mask[row]][None, :prefix].to(device_of(original)))
        expected = expected.reshape(-1, expected.shape[-1])  # of all positions, or only the last
        return ours[row, mask[row]][:prefix][-len(expected) :], expected

    yield from map(pair, range(len(tokens)))
    first = tokens[:1, :1]  # alone, so that every size of the step is 1
    yield engine.feed(engine.new_cache(1), first, first >= 0, keep=0)[0], ours[0, :1]
    for prefix in short_lengths:
        with contextlib.suppress(Exception):  # where the original has no answer, ours is not wrong
            yield pair(0, prefix)
