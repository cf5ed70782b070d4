"""Check a folder that has just been written against the graph that it came from.

What to expect is noted first, so that the two need not be in memory at once.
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
from .numerics import OtherRounding, arithmetic, verify_numerics
from .rewriting import exact_length, random_tokens, stepwise_logits

LARGEST_FIRST = 4096  # slots; the time of a row's first eviction may grow with their square


class Expected(NamedTuple):
    """What a written copy of a model must reproduce."""

    model: str  # its name, for messages
    logits: Tensor
    rounded: Tensor  # the same, with other rounding
    noise: torch.dtype
    kept: dict[tuple[int, bool], Tensor]  # the positions after an eviction of each kind

    def verify(self, copy: Engine, culprit: str) -> None:
        if difference := verify_numerics(
            _logits(copy), self.logits, self.noise, lambda: self.rounded
        ):
            raise UnsupportedModelError(self.model, culprit, difference)
        for key, kept in self.kept.items():
            heads = zip(_kept(copy, *key), kept, strict=True)
            # Rounding may swap a near tie for the last place, and no more.
            if any(int((~torch.isin(a, b)).sum()) > 1 for a, b in heads):
                raise UnsupportedModelError(copy.layout.policy, culprit, "it evicts other tokens")


def expect(engine: Engine, report: Report, evictions: bool = True) -> Expected:
    """Run an engine, and return what a copy of it must give."""
    # In a quantized cache or matmul, a last bit can mean another level.
    has_levels = report.kv_bits or report.weight_bits
    own = torch.bfloat16 if has_levels else getattr(torch, engine.layout.dtype)
    noise = arithmetic(own, engine.device.name)
    with OtherRounding(noise):
        rounded = _logits(engine)
    kinds = {kind: key for key, kind in eviction_kinds(engine.layout).items() if evictions}
    tried = (key for kind, key in kinds.items() if not kind.first or kind.slots <= LARGEST_FIRST)
    kept = {key: _kept(engine, *key) for key in tried}
    return Expected(report.model, _logits(engine), rounded=rounded, noise=noise, kept=kept)


def _logits(engine: Engine) -> Tensor:
    """Return the logits of a batch and of a single row, joined."""
    tokens = random_tokens(engine, exact_length(engine, 16))
    batches = tokens, tokens[:1, :5]
    logits = [stepwise_logits(engine, x, _cache(engine, len(x)))[0] for x in batches]
    return torch.cat([x.flatten(0, 1) for x in (*logits, *_with_optional_io(engine, tokens))])


def _cache(engine: Engine, rows: int) -> Cache:
    """Return an empty cache. In an encoder-decoder, each row's encoder KV has another length."""
    cache = engine.new_cache(rows)
    seeded = torch.Generator().manual_seed(0)
    shapes = engine.runner.optional_io.sources
    dtype = getattr(torch, engine.layout.dtype)
    for row in range(rows if shapes else 0):
        drawn = (torch.randn(heads, 5 - row, width, generator=seeded) for heads, width in shapes)
        cache.update_sequence(
            row, encoder_kv=EncoderKV([engine.device.array(x.to(dtype)) for x in drawn])
        )
    return cache


def _with_optional_io(engine: Engine, tokens: Tensor) -> Iterator[Tensor]:
    """Yield the logits of a prompt with an input embedding and offsets, if the model takes any."""
    optional_io = engine.runner.optional_io
    vectors = InputEmbeddings()
    tokens = tokens[:, :3].clone()
    if optional_io.width:
        vector = np.random.default_rng(0).standard_normal(optional_io.width, np.float32) / 50
        tokens[0, 0] = vectors.add(vector, 3 * np.arange(optional_io.axes))
        yield engine.feed(engine.new_cache(len(tokens)), tokens, tokens >= 0, 0, vectors).cpu()


def _kept(engine: Engine, number: int, first: bool) -> Tensor:
    group = engine.layout.groups[number]
    state = {t: engine.device.array(x) for t, x in _random_state(group).items()}
    engine.runner.evict([Job(number, first, group.slots, 1, list(state.values()))])
    return state[group[Role.POSITIONS]].cpu()


def _random_state(group: Group) -> dict[StateTensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    state = {}
    for t in group.tensors:
        values = torch.rand(t.shape, generator=generator) * (255 if t.dtype == "uint8" else 1)
        if t.role is Role.POSITIONS:
            values = torch.arange(group.slots).repeat(t.shape[0], 1)
        state[t] = values.to(getattr(torch, t.dtype))
    return state
