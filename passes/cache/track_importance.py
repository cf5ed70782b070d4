"""Let each attention site's queries vote for the cache slots that they attend to.

    _, p, _ = budgeted_attention(...)     ->     tally = track_importance(tally, votes(p), ...)

A *site* is one attention in the graph, and a *slot* is the place of one key and value in a head.
A slot's *tally* is the sum of its votes. The policy says what a vote is and what it weighs. Padding
weighs nothing, a free slot gets no votes, and sites that share their slots share a vote.
"""

import operator

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.layout import Group, Layout, Role
from sh_compile.ops.attention import BUDGETED_ATTENTION
from sh_compile.ops.importance import (
    TRACK_IMPORTANCE,
    fading,
    only_written,
    votes_below_uniform,
    weigh_queries,
)
from sh_compile.policies import Policy, Queries, Scissorhands
from sh_compile.runtime import schedule
from ..ir import Emitter, before, graphs, origin, steps
from .step_nodes import StepNodes


def track_importance(gm: fx.GraphModule, layout: Layout, policy: Policy) -> fx.GraphModule:
    step = StepNodes(gm, layout)
    calls = _PolicyCalls(step, policy)
    decay = float(policy.decay)
    for group, sites in _readers(gm).items():
        state = step.state(group[Role.TALLY])
        tally = state
        dtype = getattr(torch, group[Role.TALLY].dtype)
        decay_weights = step.once(weigh_queries, step.real, decay, len(sites), dtype)
        fade = step.once(fading, step.real, decay, dtype) if decay != 1 else None
        for site in sites:
            with before(gm, site.next, group) as emit:
                probabilities = emit(operator.getitem, site, 1)
                votes = calls.votes(emit, group, probabilities)
                weights = calls.weights(emit, group, decay_weights)
                tally = emit(TRACK_IMPORTANCE, tally, votes, weights, fade)
            fade = None  # only a step's first reader fades the tally
        steps.update(gm, state, tally)
    return graphs.finish(gm)


class _PolicyCalls:
    """Adds calls to the methods that a policy overrides."""

    def __init__(self, step: StepNodes, policy: Policy) -> None:
        self.step = step
        self.policy = policy
        chunk = step.layout.chunk

        def queries(positions: Tensor, seen: Tensor, start: Tensor, budget: Tensor) -> Queries:
            return Queries(positions, (start + schedule.room(seen, budget, chunk))[:, None], chunk)

        def own_votes(probabilities: Tensor, **rows: Tensor) -> Tensor:
            return policy.votes(probabilities, queries(**rows))

        def reweigh(weights: Tensor, **rows: Tensor) -> Tensor:
            by_policy = policy.weights(queries(**rows))
            return weights if by_policy is None else weights * by_policy.to(weights.dtype)

        self.own_votes = own_votes
        self.reweigh = reweigh

    def votes(self, emit: Emitter, group: Group, probabilities: Node) -> Node:
        method = type(self.policy).votes
        if method is Policy.votes:
            return probabilities
        if method is Scissorhands.votes:  # as a node that a kernel can recognise
            votes = emit(votes_below_uniform, probabilities, self.step.positions)
        else:
            votes = emit(self.own_votes, probabilities, **self._rows(group))
        key_positions = self.step.state(group[Role.POSITIONS])
        return emit(only_written, votes, key_positions, self.step.positions)

    def weights(self, emit: Emitter, group: Group, plain: Node) -> Node:
        if type(self.policy).weights is Policy.weights:
            return plain
        return emit(self.reweigh, plain, **self._rows(group))

    def _rows(self, group: Group) -> dict[str, Node]:
        """Return the operands from which a policy's ``Queries`` are built.

        The budget is a tensor, so that groups of heads run the same code whatever their budgets.
        """
        return {
            "positions": self.step.positions,
            "seen": self.step.inputs.seen,
            "start": self.step.inputs.start,
            "budget": self.step.constant("budget", [group.slots]),
        }


def _readers(gm: fx.GraphModule) -> dict[Group, list[Node]]:
    """Map each group of heads that keeps a tally to the attention nodes that read its slots."""
    readers: dict[Group, list[Node]] = {}
    for site in graphs.find(gm, BUDGETED_ATTENTION):
        group = origin(site).group
        if group is not None and Role.TALLY in group:
            readers.setdefault(group, []).append(site)
    return readers
