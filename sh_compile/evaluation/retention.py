"""Which tokens each layer keeps over time, and whether attention persists as the paper claims."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..compiler import Program
from ..integrations.model import BudgetedModel
from ..ops.attention import whole_scores
from .recording import record

SNAPSHOTS = 96


@dataclass(frozen=True)
class Persistence:
    """A token is *pivotal* for a half of the text if one of its queries rates it above 1/t."""

    ratio: float  # of the first half's tokens pivotal for the second, the share pivotal for both
    pivotal: float  # the share of them pivotal for the first; near 1, `ratio` says little


@torch.no_grad()
def kept_over_time(lm: BudgetedModel, tokens: Tensor) -> Tensor:
    """[sites, snapshots, tokens]: the share of a site's KV heads that hold each position."""
    cache = lm.new_cache()
    sites = range(len(lm.report.sites))
    snapshots = []
    for part in tokens.tensor_split(min(SNAPSHOTS, len(tokens))):
        lm(part[None], cache=cache, logits_to_keep=1)
        held = [cache.positions(site)[0].cpu() for site in sites]
        shares = [h[h >= 0].bincount(minlength=len(tokens)) / len(h) for h in held]
        snapshots.append(torch.stack(shares))
    return torch.stack(snapshots, 1)


@torch.no_grad()
def persistence(program: Program, tokens: Tensor) -> list[Persistence]:
    """For each site, pooled over its query heads."""
    half = len(tokens) // 2
    results = []
    for recording in record(program, tokens, torch.tensor([0]))[1]:
        query, key, _, *index = recording.inputs
        p = whole_scores(query, key, *index, **recording.form).softmax(-1)[..., :half]
        rated = p * torch.arange(1, len(tokens) + 1, device=p.device)[:, None] > 1
        early = rated[..., :half, :].any(-2)
        late = rated[..., half:, :].any(-2)
        ratio = (early & late).sum() / late.sum() if late.any() else torch.nan
        results.append(Persistence(float(ratio), float(early.float().mean())))
    return results
