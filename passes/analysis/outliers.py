"""Find the channels of the keys that would drown the others when the cache is quantized."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sh_compile.layout import CacheSpec, Store
from sh_compile.ops import slots
from sh_compile.ops.attention import attention
from ..ir import facts, steps

TOKENS = 32
PRIME = 7919
FARTHEST = 2**15
# Times a head's median channel. Those of SmolLM2-135M reach 26, and are quantized.
HUGE = 40
LARGE = 5


def find_outliers(gm: fx.GraphModule, cache_spec: CacheSpec, longest: int | None) -> CacheSpec:
    """Return the cache spec with its outlier channels, from a step graph without a cache.

    Where a layer has a huge channel, all of its large ones count.
    """
    length = min(TOKENS, longest or TOKENS)
    positions = torch.linspace(0, (longest or FARTHEST) - 1, length, dtype=torch.float64).long()
    keys: list[Tensor] = []

    class Recorder(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is slots.token_positions:  # far apart, to see where RoPE turns an offset to
                return positions[None].to(facts(gm).device)
            if target is attention:
                keys.append(args[1])
            return super().call_function(target, args, kwargs)

    tokens = (torch.arange(length) + 1) * PRIME % facts(gm).vocab_size
    Recorder(gm).run(*steps.whole_sequence(gm, tokens, torch.arange(1)))
    stores = (
        _with_outliers(s, keys[cache_spec.sites.index(n)]) for n, s in enumerate(cache_spec.stores)
    )
    return replace(cache_spec, stores=tuple(stores))


def _with_outliers(store: Store, keys: Tensor) -> Store:
    sizes = keys.double().square().mean(0).sqrt()
    typical = sizes.median(1, keepdim=True).values
    times = torch.where(typical > 0, sizes / typical, 0)
    if not store.value_width or not (times > HUGE).any():  # a latent is normalised
        return store
    return replace(store, outliers=tuple(tuple(h.nonzero()[:, 0].tolist()) for h in times > LARGE))
