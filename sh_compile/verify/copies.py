"""Check an export or a saved folder that has just been written against the model in memory.

    expected = expect(engine, report)
    expected.verify(the folder's engine, "export_onnx")

The expected results are computed first, so that the two models need not be in memory at once. Both
the logits and the tokens that an eviction keeps are compared.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedModelError
from ..layout import Group, Role, StateTensor
from ..policies.eviction import eviction_kinds
from ..report import Report
from ..runtime import Cache, EncoderKV, Engine, InputEmbeddings, Job
from .numerics import arithmetic, other_rounding, verify_numerics
from .rewriting import exact_length, random_tokens, stepwise_logits

# A sequence's first eviction may take time with the square of the budget, so it is tried only up to
# this many slots.
LARGEST_FIRST = 4096
BATCH_TOKENS = 16  # in each row of the batch whose logits are compared
SINGLE_TOKENS = 5  # in the single row, for which a back end may have other code
ENCODER_TOKENS = 5  # in the first row's encoder output; each later row has one fewer


class Expected(NamedTuple):
    """What a written copy of a model must reproduce."""

    model: str  # the model's name, for messages
    logits: Tensor
    rounded: Tensor  # the same logits under `other_rounding`, which shows the model's own noise
    noise: torch.dtype  # the type whose rounding to expect
    # The positions that an eviction keeps, by the number of the group of heads, and by whether
    # it is the sequence's first eviction.
    kept: dict[tuple[int, bool], Tensor]

    def verify(self, copy: Engine, culprit: str) -> None:
        """Raise ``UnsupportedModelError`` if the copy differs. ``culprit`` names what made it."""
        difference = verify_numerics(_logits(copy), self.logits, self.noise, lambda: self.rounded)
        if difference:
            raise UnsupportedModelError(self.model, culprit, difference)
        for key, kept in self.kept.items():
            heads = zip(_kept(copy, *key), kept, strict=True)
            # Rounding may swap a near tie for the last place, and no more.
            if any(int((~torch.isin(a, b)).sum()) > 1 for a, b in heads):
                raise UnsupportedModelError(copy.layout.policy, culprit, "it evicts other tokens")


def expect(engine: Engine, report: Report, evictions: bool = True) -> Expected:
    """Run an engine, and return what a copy of it must give."""
    # With quantization, a changed last bit can round to the next level. That is about as much noise
    # as bfloat16 has.
    has_levels = report.kv_bits or report.weight_bits
    own = torch.bfloat16 if has_levels else getattr(torch, engine.layout.dtype)
    noise = arithmetic(own, engine.device.name)
    with other_rounding(noise):
        rounded = _logits(engine)
    # Groups of heads that evict in the same way are tried only once.
    kinds = {kind: key for key, kind in eviction_kinds(engine.layout).items() if evictions}
    tried = (key for kind, key in kinds.items() if not kind.first or kind.slots <= LARGEST_FIRST)
    kept = {key: _kept(engine, *key) for key in tried}
    return Expected(report.model, _logits(engine), rounded=rounded, noise=noise, kept=kept)


def _logits(engine: Engine) -> Tensor:
    """Return the logits of a batch and of a single row, joined."""
    tokens = random_tokens(engine, exact_length(engine, BATCH_TOKENS))
    batches = tokens, tokens[:1, :SINGLE_TOKENS]
    logits = [stepwise_logits(engine, x, _cache(engine, len(x)))[0] for x in batches]
    return torch.cat([x.flatten(0, 1) for x in (*logits, *_with_optional_io(engine, tokens))])


def _cache(engine: Engine, rows: int) -> Cache:
    """Return an empty cache. In an encoder-decoder, each row's encoder KV has another length."""
    cache = engine.new_cache(rows)
    seeded = torch.Generator().manual_seed(0)
    shapes = engine.runner.optional_io.sources
    dtype = getattr(torch, engine.layout.dtype)
    for row in range(rows if shapes else 0):
        length = ENCODER_TOKENS - row
        drawn = (torch.randn(heads, length, width, generator=seeded) for heads, width in shapes)
        encoder_kv = EncoderKV([engine.device.array(x.to(dtype)) for x in drawn])
        cache.update_sequence(row, encoder_kv=encoder_kv)
    return cache


def _with_optional_io(engine: Engine, tokens: Tensor) -> Iterator[Tensor]:
    """Yield the logits of a prompt with an input embedding and offsets, if the model takes any."""
    optional_io = engine.runner.optional_io
    vectors = InputEmbeddings()
    tokens = tokens[:, :3].clone()
    if optional_io.width:
        # At about the size of a real embedding, with another offset on each axis of positions.
        vector = np.random.default_rng(0).standard_normal(optional_io.width, np.float32) / 50
        tokens[0, 0] = vectors.add(vector, 3 * np.arange(optional_io.axes))
        yield engine.feed(engine.new_cache(len(tokens)), tokens, tokens >= 0, 0, vectors).cpu()


def _kept(engine: Engine, number: int, first: bool) -> Tensor:
    """Evict from a full, random state of one group of heads. Return the positions that stay."""
    group = engine.layout.groups[number]
    state = {t: engine.device.array(x) for t, x in _random_state(group).items()}
    engine.runner.evict([Job(number, first, group.slots, 1, list(state.values()))])
    return state[group[Role.POSITIONS]].cpu()


def _random_state(group: Group) -> dict[StateTensor, Tensor]:
    """Return one sequence's state for a group of heads, with a token in every slot."""
    generator = torch.Generator().manual_seed(0)
    state = {}
    for t in group.tensors:
        values = torch.rand(t.shape, generator=generator) * (255 if t.dtype == "uint8" else 1)
        if t.role is Role.POSITIONS:
            values = torch.arange(group.slots).repeat(t.shape[0], 1)
        state[t] = values.to(getattr(torch, t.dtype))
    return state
