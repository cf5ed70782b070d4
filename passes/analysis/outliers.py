"""Find the channels of the keys that would drown the others when the cache is quantized.

Some models have a few key channels that are far larger than the rest. If they set the scale of
quantization, the other channels round to zero. So the cache keeps such *outliers* apart.

A *store* is the cached keys and values that one or more sites read. A *site* is one attention
operation in the graph, usually one for each layer.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from sh_compile.layout import CacheSpec, Store
from sh_compile.ops import slots
from sh_compile.ops.attention import attention
from ..ir import facts, steps

TOKENS = 32  # on which the keys are measured
PRIME = 7919  # its multiples spread those tokens over the vocabulary
FARTHEST = 2**15  # their positions are spread up to here, if the model has no limit
# A channel's size, as a multiple of its head's median channel. Only a store with a huge channel has
# outliers, and then all its large channels count. SmolLM2-135M reaches 26, and quantizes well.
HUGE = 40
LARGE = 5


def find_outliers(gm: fx.GraphModule, cache_spec: CacheSpec, longest: int | None) -> CacheSpec:
    """Return the cache spec with each store's outlier channels.

    ``gm`` is a step graph without a cache, and ``longest`` is the model's position limit.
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
    """Return the store with the outliers of its ``keys`` [tokens, heads, width]."""
    sizes = keys.double().square().mean(0).sqrt()
    typical = sizes.median(1, keepdim=True).values
    times = torch.where(typical > 0, sizes / typical, 0)
    is_latent = not store.value_width  # latent attention normalises what it stores
    if is_latent or not (times > HUGE).any():
        return store
    by_head = (is_large.nonzero().flatten().tolist() for is_large in times > LARGE)
    return replace(store, outliers=tuple(map(tuple, by_head)))
