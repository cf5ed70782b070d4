"""Run a fresh export beside the graph that it came from, before it is given to the user."""

import torch
from torch import Tensor, fx

from .... import verify
from ....errors import UnsupportedModelError
from ....layout import Group, Role, StateTensor
from ....passes import facts
from ....policies import Policy
from ....policies.eviction import eviction_kinds
from ....runtime import Engine, Job
from ...torch.runner import TorchRunner


def verify_export(exported: Engine, gm: fx.GraphModule, policy: Policy) -> None:
    layout = exported.layout
    runner = TorchRunner(gm, layout, policy, "eager")
    eager = Engine(runner, layout, exported.weights, exported.bounds)
    tokens = verify.random_tokens(exported, verify.exact_length(exported, 16))

    def logits(engine: Engine = eager) -> Tensor:
        return verify.stepwise_logits(engine, tokens)[0].flatten(0, 1)

    # In a quantised cache, a last-bit difference can round to the next level.
    noise = getattr(torch, layout.dtype) if layout.kv_bits is None else torch.bfloat16
    noise = verify.arithmetic(noise, facts(gm).device)
    if difference := verify.verify_numerics(logits(exported), logits(), noise, logits):
        raise UnsupportedModelError(facts(gm).model, "ONNX Runtime", difference)

    one_of_each_kind = {kind: key for key, kind in eviction_kinds(layout).items()}
    for number, first in one_of_each_kind.values():
        group, kept = layout.groups[number], []
        for engine in (exported, eager):
            state = {t: engine.device.array(x) for t, x in _random_state(group).items()}
            engine.runner.evict([Job(number, first, group.slots, 1, list(state.values()))])
            kept.append(state[group[Role.POSITIONS]].cpu())
        # Rounding may swap a near tie for the last place, and no more.
        if any(int((~torch.isin(a, b)).sum()) > 1 for a, b in zip(*kept, strict=True)):
            raise UnsupportedModelError(layout.policy, "ONNX Runtime", "it evicts other tokens")


def _random_state(group: Group) -> dict[StateTensor, Tensor]:
    generator, state = torch.Generator().manual_seed(0), {}
    for t in group.tensors:
        values = torch.rand(t.shape, generator=generator) * (255 if t.dtype == "uint8" else 1)
        if t.role is Role.POSITIONS:
            values = torch.arange(group.slots).repeat(t.shape[0], 1)
        state[t] = values.to(getattr(torch, t.dtype))
    return state
