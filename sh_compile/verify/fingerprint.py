"""The logit fingerprint: a few logits by which any release can know a model's graph again.

Saved caches and export folders hold them, so the tokens and the entries must stay as they are.
"""

import torch
from torch import Tensor, fx

from ..layout import LogitFingerprint
from ..passes import facts, whole_sequence
from .numerics import NOISES, OtherRounding

TOKENS = 12
ENTRIES = 4
PRIME = 7919
LEAST_NOISE = 3e-5  # of the logit scale; the kernels of other machines differ by less


def logit_fingerprint(step: fx.GraphModule, dtype: torch.dtype) -> LogitFingerprint:
    """Return the fingerprint of a step graph without a cache."""
    at = torch.arange(min(TOKENS, facts(step).longest))
    tokens = (at + 1) * PRIME % facts(step).vocab_size

    def some_logits() -> Tensor:
        logits = step(*whole_sequence(step, tokens, at))[0].double().cpu()
        entries = (at[:, None] * ENTRIES + torch.arange(ENTRIES)) * PRIME % logits.shape[1]
        picked = logits.gather(1, entries).flatten()
        return torch.where(picked.abs() < 1e4, picked, 0)  # some are barred

    logits = some_logits()
    with OtherRounding(dtype):
        rounded = some_logits()
    noise = NOISES * (rounded - logits).abs().median()
    tolerance = max(noise, LEAST_NOISE * logits.abs().max())
    return LogitFingerprint(
        tuple(float(f"{x:.7g}") for x in logits.tolist()), float(f"{tolerance:.2g}")
    )
