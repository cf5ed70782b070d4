"""The logit fingerprint: a few logits by which any release can know a model's graph again.

A hash of the weights misses a change of code or configuration, and a hash of the graph would change
with every release. Saved caches and export folders hold these logits, so the choice of tokens and
entries must stay as it is.
"""

import torch
from torch import Tensor, fx

from ..layout import LogitFingerprint
from ..passes import facts, whole_sequence
from .numerics import NOISES, other_rounding

TOKENS = 12
ENTRIES = 4  # of the vocabulary, for each token
PRIME = 7919  # its multiples spread the tokens and the entries over the vocabulary
LEAST_NOISE = 3e-5  # as a share of the largest logit; the kernels of other machines differ by less
BARRED_FROM = 1e4  # a logit this large marks a token that the model bars, and is stored as 0


def logit_fingerprint(step: fx.GraphModule, dtype: torch.dtype) -> LogitFingerprint:
    """Return the fingerprint of a step graph without a cache, with a tolerance for ``dtype``."""
    at = torch.arange(min(TOKENS, facts(step).longest))
    tokens = (at + 1) * PRIME % facts(step).vocab_size

    def some_logits() -> Tensor:
        logits = step(*whole_sequence(step, tokens, at))[0].double().cpu()
        entries = (at[:, None] * ENTRIES + torch.arange(ENTRIES)) * PRIME % logits.shape[1]
        picked = logits.gather(1, entries).flatten()
        return torch.where(picked.abs() < BARRED_FROM, picked, 0)

    logits = some_logits()
    with other_rounding(dtype):
        rounded = some_logits()
    noise = NOISES * (rounded - logits).abs().median()
    tolerance = max(noise, LEAST_NOISE * logits.abs().max())
    # With only the digits that matter, the stored JSON stays short.
    stored = tuple(float(f"{x:.7g}") for x in logits.tolist())
    return LogitFingerprint(stored, float(f"{tolerance:.2g}"))
