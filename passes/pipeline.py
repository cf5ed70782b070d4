"""The passes, in order. Each takes a graph and returns it, rewritten or checked."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from sh_compile.cache.layout import Layout
from sh_compile.policies import Policy

from . import graphs
from .absorb_latents import absorb_latents
from .bound_positions import bound_positions
from .carry_recurrences import carry_recurrences
from .insert_cache import insert_cache
from .lift_masks import lift_masks
from .lift_positions import lift_positions
from .match_attention import match_attention
from .normalize import normalize
from .pick_logits import pick_logits
from .route_experts import route_experts
from .track_importance import track_importance
from .verify_locality import verify_locality
from .widen_logits import widen_logits


def understand(gm: fx.GraphModule) -> fx.GraphModule:
    """A captured graph -> one of the same whole sequence, with its attention in one form."""
    for rewrite in (
        normalize,
        match_attention,
        lift_masks,
        route_experts,
        widen_logits,
        verify_locality,
        bound_positions,
        absorb_latents,
    ):
        gm = rewrite(gm)
    return gm


def make_step(gm: fx.GraphModule, cells: Sequence[fx.GraphModule] = ()) -> fx.GraphModule:
    """An understood graph -> a new one, of a step over a batch, that lacks only the cache."""
    gm = lift_positions(graphs.clone(gm))
    gm = carry_recurrences(gm, [normalize(graphs.clone(cell)) for cell in cells])
    return pick_logits(gm)


def add_cache(gm: fx.GraphModule, layout: Layout, policy: Policy) -> fx.GraphModule:
    """A step graph -> a new one with a cache. Both back ends start from it."""
    return track_importance(insert_cache(graphs.clone(gm), layout), layout, policy)
