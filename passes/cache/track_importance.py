"""Let each site's queries vote for the slots that they attend to.

    _, p, _ = budgeted_attention(...)     ->     tally = track_importance(tally, votes(p), ...)

The policy says what a vote is and what it weighs. Padding weighs nothing, a free slot gets no
votes, and sites that share their slots share a vote.
"""

import operator

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.layout import Group, Layout, Role
from sh_compile.ops.attention import BUDGETED_ATTENTION
from sh_compile.ops.importance import TRACK_IMPORTANCE, fading, weigh_queries
from sh_compile.policies import Policy, Queries
from sh_compile.runtime import schedule
from ..ir import before, graphs, origin, steps
from .step_nodes import StepNodes


def track_importance(gm: fx.GraphModule, layout: Layout, policy: Policy) -> fx.GraphModule:
    step = StepNodes(gm, layout)
    chunk = layout.chunk
    decay = float(policy.decay)

    # What the graph calls of the policy. `row` is a row's `seen` and `start`, and the budget.
    def queries(positions: Tensor, seen: Tensor, start: Tensor, budget: Tensor) -> Queries:
        return Queries(positions, (start + schedule.room(seen, budget, chunk))[:, None], chunk)

    def votes(p: Tensor, held: Tensor, positions: Tensor, *row: Tensor) -> Tensor:
        written = held[:, :, None, None, :] <= positions[:, None, None, :, None]
        return torch.where(written, policy.votes(p, queries(positions, *row)), 0)

    def reweigh(weights: Tensor, positions: Tensor, *row: Tensor) -> Tensor:
        own = policy.weights(queries(positions, *row))
        return weights if own is None else weights * own.to(weights.dtype)

    for group, sites in _readers(gm).items():
        tally = state = step.state(group[Role.TALLY])
        dtype = getattr(torch, group[Role.TALLY].dtype)
        plain = step.once(weigh_queries, step.real, decay, len(sites), dtype)
        fade = step.once(fading, step.real, decay, dtype) if decay != 1 else None
        # The budget is data, so that groups run the same code whatever their budgets.
        row = step.inputs.seen, step.inputs.start, step.constant("budget", [group.slots])
        for site in sites:
            with before(gm, site.next, group) as emit:
                cast = emit(operator.getitem, site, 1)
                weights = plain
                if type(policy).votes is not Policy.votes:
                    held = step.state(group[Role.POSITIONS])
                    cast = emit(votes, cast, held, step.positions, *row)
                if type(policy).weights is not Policy.weights:
                    weights = emit(reweigh, plain, step.positions, *row)
                tally = emit(TRACK_IMPORTANCE, tally, cast, weights, fade)
            fade = None  # only a step's first reader fades the tally
        steps.update(gm, state, tally)
    return graphs.finish(gm)


def _readers(gm: fx.GraphModule) -> dict[Group, list[Node]]:
    readers: dict[Group, list[Node]] = {}
    for site in graphs.find(gm, BUDGETED_ATTENTION):
        if (group := origin(site).group) is not None and Role.TALLY in group:
            readers.setdefault(group, []).append(site)
    return readers
