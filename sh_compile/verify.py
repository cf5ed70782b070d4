"""The numerical verifier: a rewritten model against the original, on the same tokens."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .errors import UnsupportedModelError, first_line
from .frontend.decoder import Decoder, device_of, quietly
from .passes import Facts
from .runtime import Engine

# Of the logit scale. The 16-bit types round every intermediate result, and differently in a step
# than in a whole sequence. Many float64 models compute their norms and RoPE in float32.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
VERIFIED_LENGTH = 32


def verify_rewriting(engine: Engine, original: Decoder, found: Facts) -> None:
    """Refuse the model unless the engine gives the original's logits."""
    tokens = random_tokens(engine, exact_length(engine, VERIFIED_LENGTH))
    try:
        pairs = list(paired_logits(engine, original, tokens, found.doubtful_lengths))
    except (IndexError, RuntimeError) as error:
        raise UnsupportedModelError(found.model, "forward", first_line(error)) from error
    dtype = arithmetic(getattr(torch, engine.layout.dtype), found.device)
    for pair in pairs:
        if difference := verify_numerics(*pair, dtype):
            raise UnsupportedModelError(found.model, "forward", difference)
    alone = pairs[0][1]
    together = _among_others(original, tokens, alone)
    if together is not None and verify_numerics(together, alone, dtype):
        reason = "a row's logits depend on the other rows of its batch, or on their number"
        raise UnsupportedModelError(found.model, "forward", reason)


def arithmetic(dtype: torch.dtype, device: torch.device | str) -> torch.dtype:
    """The type whose rounding to expect. If the user has turned TF32 on, that is float16's."""
    tf32 = (
        torch.device(device).type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    return torch.float16 if dtype == torch.float32 and tf32 else dtype


@torch.no_grad()
def _among_others(original: Decoder, tokens: Tensor, alone: Tensor) -> Tensor | None:
    """The first row's logits in a batch, which a capture of one row says nothing about."""
    with contextlib.suppress(Exception), quietly():  # a model may take only one row
        logits = original(tokens.to(device_of(original)))
        if len(logits) == len(tokens):
            return logits[0].reshape(alone.shape)
    return None


def exact_length(engine: Engine, most: int) -> int:
    """The length up to which nothing is evicted."""
    return min([most, *engine.budgets, limit.tokens if (limit := engine.bounds.limit) else most])


def random_tokens(engine: Engine, length: int) -> Tensor:
    seeded = torch.Generator().manual_seed(0)
    return torch.randint(engine.bounds.vocab_size, (2, length), generator=seeded)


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


def logit_error(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The distance between two [tokens, vocabulary] tensors, as a share of the logit scale."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    barred = expected.isinf() | (expected <= torch.finfo(dtype).min)  # tokens never to be chosen
    if not torch.equal(actual[barred], expected[barred]):
        return float("inf")
    gaps = (actual - expected).masked_fill(barred, 0).abs().amax(-1).nan_to_num(float("inf"))
    scale = float(expected.masked_fill(barred, 0).abs().max()) or 1.0
    # In 16 bits, rounding can send a token to another expert, so a few may be far off.
    return float(gaps.max() if dtype.itemsize > 2 else gaps.median()) / scale


def verify_numerics(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """How the logits differ, if it is by more than rounding explains."""
    error, tolerance = logit_error(actual, expected, dtype), TOLERANCES[dtype]
    if error <= tolerance:
        return None
    allowed = f"(allowed: {tolerance:g})"
    return f"logits differ from the original's by {error:.2g} of their scale {allowed}"
