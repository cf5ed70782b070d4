"""Measures which tokens each layer keeps over time, and how far attention persists.

Persistence is the hypothesis of Scissorhands (Liu et al., 2023): tokens that drew much attention
before will draw it again. A *site* is one attention operation, usually one for each layer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..compiler import Program
from ..integrations.model import BudgetedModel
from ..ops.attention import whole_scores
from .recording import record

SNAPSHOTS = 96  # of the cache over a text, which are the rows of the plot


@dataclass(frozen=True)
class Persistence:
    """How far the two halves of a text attend to the same tokens of the first half, at one site.

    A token is *pivotal* for a half if one of that half's queries, the t-th of the text, gives it an
    attention weight above 1/t. The fields are keys in the JSON that ``inspect`` writes.
    """

    ratio: float  # of the tokens pivotal for the second half, the share pivotal for both
    pivotal: float  # the share pivotal for the first half; near 1, `ratio` says little


@torch.no_grad()
def kept_over_time(lm: BudgetedModel, tokens: Tensor) -> Tensor:
    """Prefill ``tokens`` in pieces, and take a snapshot of the cache after each.

    Returns [sites, snapshots, tokens]: the share of a site's KV heads that hold each position.
    """
    cache = lm.new_cache()
    sites = range(len(lm.report.sites))
    snapshots = []
    for piece in tokens.tensor_split(min(SNAPSHOTS, len(tokens))):
        lm(piece[None], cache=cache, logits_to_keep=1)
        shares = []
        for site in sites:
            positions = cache.positions(site)[0].cpu()  # [heads, slots], negative where empty
            heads_holding = positions[positions >= 0].bincount(minlength=len(tokens))
            shares.append(heads_holding / len(positions))
        snapshots.append(torch.stack(shares))
    return torch.stack(snapshots, 1)


@torch.no_grad()
def persistence(program: Program, tokens: Tensor) -> list[Persistence]:
    """Return each site's persistence under full attention, pooled over its query heads."""
    half = len(tokens) // 2
    _, recordings = record(program, tokens, pick=torch.tensor([0]))
    results = []
    for recording in recordings:
        query, key, _, *indexer_inputs = recording.inputs
        scores = whole_scores(query, key, *indexer_inputs, **recording.options)
        weights = scores.softmax(-1)[..., :half]  # [..., queries, keys of the first half]
        t = torch.arange(1, len(tokens) + 1, device=weights.device)[:, None]
        above_uniform = weights * t > 1
        early = above_uniform[..., :half, :].any(-2)
        late = above_uniform[..., half:, :].any(-2)
        ratio = (early & late).sum() / late.sum() if late.any() else torch.nan
        results.append(Persistence(float(ratio), float(early.float().mean())))
    return results
