"""Checks for users to run on their own models."""

from __future__ import annotations

from torch import Tensor, nn

from . import parity, passes
from .generation import check_tokens
from .hf.adapt import as_decoder
from .hf.model import BudgetedModel

__all__ = ["assert_parity"]


def assert_parity(
    model: nn.Module,
    lm: BudgetedModel,
    input_ids: Tensor | None = None,
    *,
    tolerance: float | None = None,
) -> float:
    """Check that ``lm`` gives the logits of ``model`` while nothing has been evicted.

    ``input_ids`` [batch, tokens] must fit the budget; by default they are random, up to 256 a row.
    They go through a padded batch, chunked prefill and decode. Returns the largest error as a share
    of the logit scale, and raises ``AssertionError`` above ``tolerance`` (1e-4 for float32).
    """
    engine = lm._engine
    if input_ids is None:
        input_ids = parity.random_tokens(engine, parity.exact_length(engine, 256))
    tokens, _ = check_tokens(input_ids, None, engine.vocab_size)
    if (exact := parity.exact_length(engine, tokens.shape[1])) < tokens.shape[1]:
        raise ValueError(
            f"input_ids has {tokens.shape[1]} tokens, but lm is exact only up to {exact}"
        )
    pairs = parity.paired_logits(engine, as_decoder(model), tokens)
    error = max(passes.logit_error(ours, expected, lm.dtype) for ours, expected in pairs)
    tolerance = passes.TOLERANCES[lm.dtype] if tolerance is None else tolerance
    if not error <= tolerance:
        raise AssertionError(
            f"logits differ by {error:.2g} of their scale (allowed: {tolerance:g})"
        )
    return error
