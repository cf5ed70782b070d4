"""Check a model with its cache against the original, in a padded batch of short sequences.

The sequences fit the budget, so nothing is evicted, and the logits must be the original's.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..frontend import lines
from ..frontend.decoder import Decoder, device_of
from ..frontend.patches import quietly
from ..passes import Facts
from ..runtime import Cache, Engine
from .numerics import arithmetic, verify_numerics

VERIFIED_LENGTH = 32  # tokens
PADDING_PER_ROW = 3  # each row of the batch has so many more tokens of left padding than the last

# Our logits, the original's, and a function that computes the original's again.
Pair = tuple[Tensor, Tensor, Callable[[], Tensor]]


def verify_rewriting(engine: Engine, original: Decoder, found: Facts) -> None:
    """Refuse the model unless the engine gives the original's logits."""
    tokens = random_tokens(engine, exact_length(engine, VERIFIED_LENGTH))
    try:
        pairs = list(paired_logits(engine, original, tokens, found.unproved_lengths))
    except (IndexError, RuntimeError) as error:
        raise failed(found.model, error) from error
    dtype = arithmetic(getattr(torch, engine.layout.dtype), found.device)
    for ours, expected, again in pairs:
        if difference := verify_numerics(ours, expected, dtype, again):
            raise UnsupportedModelError(found.model, "forward", difference)


def failed(model: str, error: Exception) -> UnsupportedModelError:
    """Return the refusal for an error during a comparison. It says which of the two has failed."""
    if lines.comes_from_model(error):
        message = str(error).strip().partition("\n")[0]
        reason = f"the model itself fails on random tokens ({message})"
        return UnsupportedModelError(model, "forward", reason, lines.of_error(error))
    return UnsupportedModelError(model, "forward", "its rewritten graph fails on random tokens")


@torch.no_grad()
def first_logits(original: Decoder, tokens: Tensor) -> Tensor:
    """Run the original, and return the logits [tokens, vocabulary] of the batch's first row.

    A model that returns only its last position's logits gives [1, vocabulary].
    """
    with quietly():
        logits = original(tokens.to(device_of(original)))
    if len(tokens) > 1 and len(logits) not in (len(tokens), tokens.numel()):
        raise ValueError("the logits do not begin with the rows")
    return logits.reshape(len(tokens), -1, logits.shape[-1])[0]


def exact_length(engine: Engine, most: int) -> int:
    """Return the length, at most ``most``, up to which nothing is evicted."""
    limit = engine.bounds.limit
    return min(most, *engine.budgets, limit.tokens if limit else most)


def random_tokens(engine: Engine, length: int) -> Tensor:
    """Return ids [2, length], which are the same on every call."""
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(engine.bounds.vocab_size, (2, length), generator=seeded)


def stepwise_logits(
    engine: Engine, tokens: Tensor, cache: Cache | None = None
) -> tuple[Tensor, Tensor]:
    """Return a padded batch's logits from two prefill and two decode calls, and its mask."""
    rows, length = tokens.shape
    padding = torch.arange(rows)[:, None] * PADDING_PER_ROW % length
    mask = torch.arange(length) >= padding
    cuts = sorted({0, length // 3, max(length - 2, 0), length - 1, length})
    cache = cache or engine.new_cache(rows)
    calls = zip(tokens.tensor_split(cuts[1:-1], 1), mask.tensor_split(cuts[1:-1], 1), strict=True)
    return torch.cat([engine.feed(cache, *call, keep=0) for call in calls], 1).cpu(), mask


@torch.no_grad()
def paired_logits(
    engine: Engine, original: Decoder, tokens: Tensor, short_lengths: Iterable[int] = ()
) -> Iterator[Pair]:
    """Yield our logits and the original's: for each row, for a single token, and for prefixes.

    ``short_lengths`` are those of the prefixes. At these lengths the model's code may take another
    path than the one that was traced.
    """
    ours, mask = stepwise_logits(engine, tokens)

    def pair(row: int, prefix: int | None = None) -> Pair:
        expect = functools.partial(first_logits, original, tokens[row, mask[row]][None, :prefix])
        expected = expect()
        return ours[row, mask[row]][:prefix][-len(expected) :], expected, expect

    yield from map(pair, range(len(tokens)))

    def alone() -> Tensor:  # one token of one row, where a squeeze could remove a wrong dimension
        return engine.feed(engine.new_cache(1), tokens[:1, :1], tokens[:1, :1] >= 0, keep=0)[0]

    yield ours[0, :1], alone(), alone
    for prefix in short_lengths:
        with contextlib.suppress(Exception):  # where the original has no answer, ours is not wrong
            yield pair(0, prefix)
