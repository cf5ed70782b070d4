"""Run a fresh export beside the graph that it came from, before it is given to the user."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor, fx

from ... import parity, passes
from ...cache.eviction import Eviction, Job
from ...cache.layout import Group
from ...errors import UnsupportedModelError
from ...generation import Engine
from ...policies import Policy
from ..compiled import TorchRunner


def verify_export(exported: Engine, gm: fx.GraphModule, policy: Policy, dtype: torch.dtype) -> None:
    layout = exported.layout
    eager = replace(exported, runner=TorchRunner(gm, layout, policy, "eager"))
    tokens = parity.random_tokens(exported, parity.exact_length(exported, 16))
    actual, expected = (
        parity.stepwise_logits(e, tokens)[0].flatten(0, 1) for e in (exported, eager)
    )
    # In a quantised cache, a last-bit difference can round to the next level.
    noise = dtype if layout.kv_bits is None else torch.bfloat16
    if difference := passes.verify_numerics(actual, expected, noise):
        raise UnsupportedModelError(gm.meta["model"], "ONNX Runtime", difference)

    groups = [group for group in layout.groups if not group.ring]
    evictions = {Eviction.of(layout, g, first): g for g in groups for first in (True, False)}
    for eviction, group in evictions.items():
        kept = []
        for runner in (exported.runner, eager.runner):
            tensors = [x.to(runner.device) for x in _random_state(group)]
            runner.evict([Job(eviction, group.slots, tensors)])
            kept.append(tensors[eviction.fields.index("positions")].cpu())
        # Rounding may swap a near tie for the last place, and no more.
        if any(int((~torch.isin(a, b)).sum()) > 1 for a, b in zip(*kept, strict=True)):
            raise UnsupportedModelError(layout.policy, "ONNX Runtime", "it evicts other tokens")


def _random_state(group: Group) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    tensors = []
    for t in group.tensors:
        values = torch.rand(t.shape, generator=generator) * (255 if t.dtype == "uint8" else 1)
        values = torch.arange(group.slots).repeat(t.shape[0], 1) if t.initial == "slot" else values
        tensors.append(values.to(t.torch_dtype))
    return tensors
