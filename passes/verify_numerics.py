"""The numerical verifier: a rewritten model must give the logits of the original."""

from __future__ import annotations

import torch
from torch import Tensor

# Of the logit scale. The 16-bit types round every intermediate result, and differently in a step
# than in a whole sequence. Many float64 models compute their norms and RoPE in float32.
TOLERANCES = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def logit_error(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> float:
    """The distance between two [tokens, vocabulary] tensors, as a share of the logit scale."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    barred = expected.isinf() | (expected <= torch.finfo(dtype).min)  # tokens never to be chosen
    if not torch.equal(actual[barred], expected[barred]):
        return float("inf")
    gaps = (actual - expected).masked_fill(barred, 0).abs().amax(-1).nan_to_num(float("inf"))
    scale = float(expected.masked_fill(barred, 0).abs().max()) or 1.0
    # In 16 bits, rounding can send a token to another expert, so a few may be far off.
    return float(gaps.max() if dtype.itemsize > 2 else gaps.median()) / scale


def verify_numerics(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str | None:
    """How the logits differ, if it is by more than rounding explains."""
    error, tolerance = logit_error(actual, expected, dtype), TOLERANCES[dtype]
    if error <= tolerance:
        return None
    return (
        f"logits differ from the original's by {error:.2g} of their scale (allowed: {tolerance:g})"
    )
