"""Let each site's queries vote for the slots that they attend to.

    _, p, _ = budgeted_attention(...)     ->     tally = track_importance(tally, votes(p), ...)

The policy says what a vote is and what it weighs. Padding weighs nothing, a free slot gets no
votes, and sites that share their slots share a vote.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter

import torch
from torch import Tensor, fx

from sh_compile.cache.layout import Group, Layout
from sh_compile.ops.attention import BUDGETED_ATTENTION
from sh_compile.ops.importance import TRACK_IMPORTANCE
from sh_compile.policies import Policy, Queries

from . import graphs, steps


def track_importance(gm: fx.GraphModule, layout: Layout, policy: Policy) -> fx.GraphModule:
    if not policy.counters(layout.chunk):
        return gm
    real, positions = steps.real_and_positions(gm)
    seen = graphs.placeholder(gm, "seen")
    sites = [n for n in graphs.find(gm, BUDGETED_ATTENTION) if not n.meta["group"].ring]
    readers = Counter(site.meta["group"] for site in sites)
    ballots: dict[tuple[int, torch.dtype], list[fx.Node]] = {}
    tallies: dict[Group, fx.Node] = {}

    def queries(positions: Tensor, seen: Tensor, budget: Tensor) -> Queries:
        passed = torch.where(seen < budget, 0, (seen - budget).abs() // layout.chunk + 1)
        return Queries(positions, (budget + passed * layout.chunk)[:, None], layout.chunk)

    def votes(p: Tensor, positions: Tensor, held: Tensor, seen: Tensor, budget: Tensor) -> Tensor:
        written = held[:, :, None, None, :] <= positions[:, None, None, :, None]
        return torch.where(written, policy.votes(p, queries(positions, seen, budget)), 0)

    def weigh_queries(real: Tensor, readers: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weights [B, C, T] of a step's votes, and how much earlier ones fade [B, 1, 1, 1]."""
        ones = real.to(dtype)
        count = ones.sum(1, keepdim=True)
        weights = (ones * policy.decay ** (count - ones.cumsum(1)) / readers)[:, None, :]
        return weights, (policy.decay**count)[:, :, None, None]

    def reweigh(weights: Tensor, positions: Tensor, seen: Tensor, budget: Tensor) -> Tensor:
        own = policy.weights(queries(positions, seen, budget))
        return weights if own is None else weights * own.to(weights.dtype)

    @functools.cache
    def budget_of(slots: int) -> fx.Node:
        """As data, so that groups run the same code whatever their budgets."""
        with graphs.before(gm, positions.next) as emit:
            return emit.constant("budget", torch.tensor([slots]))

    for site in sites:
        group: Group = site.meta["group"]
        spec = next(t for t in group.tensors if t.field == "tally")
        if (key := (readers[group], spec.torch_dtype)) not in ballots:
            with graphs.before(gm, positions.next) as emit:
                ballot = emit(weigh_queries, real, *key)
                ballots[key] = [emit(operator.getitem, ballot, i) for i in range(2)]
        weights, fade = ballots[key]
        state = graphs.placeholder(gm, spec.name)
        with graphs.before(gm, site.next, group=group) as emit:
            cast = emit(operator.getitem, site, 1)
            if type(policy).votes is not Policy.votes:
                held = graphs.placeholder(gm, group.name("positions"))
                cast = emit(votes, cast, positions, held, seen, budget_of(group.slots))
            if type(policy).weights is not Policy.weights:
                weights = emit(reweigh, weights, positions, seen, budget_of(group.slots))
            # Only a step's first reader fades the tally.
            earlier = tallies.get(group)
            fading = fade if earlier is None and policy.decay != 1 else None
            tallies[group] = emit(TRACK_IMPORTANCE, earlier or state, cast, weights, fading)
        steps.update(gm, state, tallies[group])
    return graphs.finish(gm)
