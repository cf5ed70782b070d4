"""Ties a step graph to the model that it stands for, by a few of its logits."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import fx

from ..backends.torch.device import plain_mode
from ..distributed.sharding import Share
from ..frontend.decoder import Decoder
from ..layout import CacheSpec, LogitFingerprint
from ..passes import facts
from ..runtime import Weights
from ..verify import ReferenceLogits, arithmetic, logit_fingerprint

AUTOCASTING = "cpu", "cuda", "mps", "xpu"


def step_arithmetic(step: fx.GraphModule, cache_spec: CacheSpec) -> torch.dtype:
    types = (getattr(torch, store.dtype) for store in cache_spec.stores)
    return arithmetic(min(types, key=lambda dtype: dtype.itemsize), facts(step).device)


def agreement(
    step: fx.GraphModule, cache_spec: CacheSpec, frozen: bool
) -> Callable[[Decoder], bool]:
    """Return a test of whether a model gives the graph's logits. A frozen one drops the graph."""
    reference = ReferenceLogits(step, step_arithmetic(step, cache_spec))
    if frozen:
        reference.freeze()
    return plain_mode(*AUTOCASTING)(reference.agree_with)


def observed(
    weights: Weights, step: fx.GraphModule, cache_spec: CacheSpec, share: Share | None
) -> Weights:
    """Add the logit fingerprint to the weights.

    The graph is run only when a cache is saved or moved, unless all ranks must run it.
    """

    @functools.cache
    @plain_mode(*AUTOCASTING)
    def after(changes: int) -> LogitFingerprint:
        return logit_fingerprint(step, step_arithmetic(step, cache_spec))

    if share is not None:
        first = after(0)
        return replace(weights, behaviour=lambda: None if weights.changes() else first)
    return replace(weights, behaviour=lambda: after(weights.changes()))
