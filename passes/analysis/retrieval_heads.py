"""Measure which attention heads retrieve, without any text.

The model reads a run of random ids twice. In the second run, a *retrieval head* attends to the
token that followed the same id in the first. The heads are measured as recall will use them: on
queries and keys that have been freed of their positions.

A *site* is one attention operation in the graph, usually one for each layer. *Recall* is the search
for evicted text that a question calls for.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, fx

from sh_compile.layout import SINKS
from sh_compile.layout.index_spec import IndexSpec, RetrievalHead, key_bytes
from ..ir import facts, steps

RUN = 96  # the number of random ids
WARM_UP = 8  # so many tokens of the second run pass before a head can know that it is a repeat
LEAST_SHARE = 0.5  # of its attention that a query head must give to the right token
ENOUGH_QUERY_HEADS = 2  # more KV heads than it takes for so many find no more


@dataclass(frozen=True)
class MeasuredHead:
    """How well one KV head retrieves."""

    site: int
    kv_head: int
    shares: tuple[float, ...]  # of each query head's attention, that went to the right token
    mean_key: np.ndarray

    @property
    def query_heads(self) -> tuple[int, ...]:
        return tuple(head for head, share in enumerate(self.shares) if share >= LEAST_SHARE)

    @property
    def strength(self) -> float:
        return sum(self.shares[head] for head in self.query_heads)


@dataclass(frozen=True)
class RetrievalHeads:
    """The heads that were chosen, and the mean of each one's keys."""

    spec: IndexSpec
    mean_keys: tuple[np.ndarray, ...]


def measure_heads(exposed: fx.GraphModule) -> list[MeasuredHead]:
    """Measure each KV head of a step graph that ``expose_all_heads`` has made."""
    run = min(RUN, facts(exposed).longest // 2)
    if run <= 2 * WARM_UP:
        return []
    ids = torch.from_numpy(np.random.default_rng(0).integers(facts(exposed).vocab_size, size=run))
    sites = exposed(*steps.whole_sequence(exposed, ids.repeat(2), torch.arange(1)))

    measured = []
    for site, (queries, keys) in sites.items():
        keys = keys.cpu().float()
        shares = _shares(queries.cpu().float(), keys, run)
        for kv_head, own_shares in enumerate(shares.tolist()):
            mean_key = keys[SINKS:, kv_head].mean(0).numpy()  # the sinks' keys are like no other
            measured.append(MeasuredHead(site, kv_head, tuple(own_shares), mean_key))
    return measured


def choose_heads(measured: Sequence[MeasuredHead], allowance: int) -> RetrievalHeads | None:
    """Choose the strongest heads whose keys fit in ``allowance`` bytes a token, if any do."""
    usable = [
        head
        for head in measured
        if head.query_heads
        and len(head.mean_key) % 2 == 0
        and key_bytes(len(head.mean_key)) <= allowance
    ]
    if not usable:
        return None
    ranked = sorted(usable, key=lambda head: (-head.strength, head.site, head.kv_head))
    width = len(ranked[0].mean_key)
    alike = [head for head in ranked if len(head.mean_key) == width]
    best: list[MeasuredHead] = []
    for head in alike[: allowance // key_bytes(width)]:
        if sum(len(chosen.query_heads) for chosen in best) < ENOUGH_QUERY_HEADS:
            best.append(head)
    # In the graph's order, so that rounding cannot swap two heads that are about as strong.
    best.sort(key=lambda head: (head.site, head.kv_head))
    heads = tuple(RetrievalHead(head.site, head.kv_head, head.query_heads) for head in best)
    return RetrievalHeads(IndexSpec(heads, width), tuple(head.mean_key for head in best))


def _shares(queries: Tensor, keys: Tensor, run: int) -> Tensor:
    """Return each query head's mean attention to the right token: [KV heads, query heads each].

    ``queries`` is [2 * run, query heads, width], and ``keys`` [2 * run, KV heads, width]. The
    first tokens are left out, since they draw most attention from afar.
    """
    asking = torch.arange(run + WARM_UP, 2 * run - 1)
    grouped = queries[asking].unflatten(1, (keys.shape[1], -1))
    attention = torch.einsum("qhgd,khd->hgqk", grouped, keys[SINKS:run]).softmax(-1)
    return attention[:, :, torch.arange(len(asking)), asking - run + 1 - SINKS].mean(-1)
