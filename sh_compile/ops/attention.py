"""Attention over a whole sequence, and the budgeted-attention node that replaces it.

A *site* is one attention in the graph, a *slot* is the place of one key and value in a head, and a
*step* is one run of the graph on some tokens of each row. A *span* is an aligned block of positions
outside which a query sees nothing (chunked attention). ``score`` is a formula of ``formula.py``.

Shapes: N tokens in all, B rows, T tokens a row, H key-value heads, G query heads to each, S slots.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import as_node
from .formula import HEAD, evaluate, parse
from .matmul import by_group
from .piecewise import DOT_KEYS_PIECEWISE, MIX_VALUES_PIECEWISE, dot_keys, mix_values
from .residuals import corrections
from .selection import indexer

HIDDEN = -1e30  # finite, so that a padding query that sees no key yields no NaN


def precise(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which a model of this type computes scores and importance."""
    return torch.promote_types(dtype, torch.float32)


def visible(query: Tensor, key: Tensor, window: int | None, span: int | None) -> Tensor:
    """Tell whether a query position may see a key position: causal, in a window, in one span."""
    mask = key <= query
    if window is not None:
        mask = mask & (key > query - window)
    if span is not None:
        mask = mask & (key >= query - query % span)
    return mask


def _crossed(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Shape positions [B, T] and [B, H, S] to broadcast against scores [B, H, G, T, S]."""
    return queries[:, None, None, :, None], keys[:, :, None, None, :]


def slot_mask(queries: Tensor, keys: Tensor, window: int | None, span: int | None) -> Tensor:
    """Make the additive mask [B, H, 1, T, S] from query [B, T] and key positions [B, H, S]."""
    return torch.where(visible(*_crossed(queries, keys), window, span), 0.0, HIDDEN)


def narrow_mask(mask: Tensor, taken: Tensor) -> Tensor:
    """Also hide the slots that the indexer of learned sparse attention has not selected."""
    return torch.where(taken, mask, HIDDEN)


def whole_scores(
    query: Tensor,
    key: Tensor,
    *index: Tensor,
    score: str,
    tables: Sequence[Tensor] = (),
    scale: float = 1.0,
    causal: bool = False,
    window: int | None = None,
    span: int | None = None,
    selected: int | None = None,
    run: int = 1,
) -> Tensor:
    """Compute the softmax's input [H, G, N, N] from a whole sequence's [N, H * G, D] and [N, H, D].

    ``index``, ``selected`` and ``run`` are the arguments of the site's ``indexer``, if it has one.
    """
    dtype = precise(query.dtype)
    heads = key.shape[1]
    at = torch.arange(len(query), device=query.device)
    grouped = query.unflatten(1, (heads, -1)).to(dtype) * scale
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.to(dtype))
    variables = {"score": scores, "query": at[:, None], "key": at, "length": at[-1] + 1}
    scores = evaluate(parse(score), variables, tables, head_shape=(heads, -1, 1, 1))
    if selected is not None:
        scores = narrow_mask(scores, indexer(*index, selected=selected, run=run))
    return scores.masked_fill(~visible(at[:, None], at, window, span), HIDDEN) if causal else scores


def attention(
    query: Tensor, key: Tensor, value: Tensor, *index: Tensor, **form: Any
) -> tuple[Tensor, Tensor]:
    """Attend within a whole sequence. Every matched site takes this form until it has a cache.

    Returns the output [N, H * G, Dv] and the scores' log-sum-exp [N, H * G].
    """
    scores = whole_scores(query, key, *index, **form)
    output = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value.to(scores.dtype))
    return output.flatten(1, 2), scores.logsumexp(-1).flatten(0, 1).T


def score_learned_keys(
    scores: Tensor, positions: Tensor, *, score: str, tables: Sequence[Tensor]
) -> Tensor:
    """Apply a site's formula to the scores [N, heads, n] of keys that stand before position 0."""
    key = torch.arange(-scores.shape[2], 0, device=scores.device)
    variables = {"score": scores, "query": positions[:, None, None], "key": key}
    return evaluate(parse(score), variables, tables, head_shape=(-1, 1)).clamp_min(HIDDEN)


def attend(
    query: Tensor,
    query_positions: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    key_scales: Sequence[Tensor],
    value_scales: Sequence[Tensor],
    residuals: Tensor | None,
    key_positions: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    tables: Sequence[Tensor],
    score: str,
    scale: float,
    bits: int | None,
    normalizer: bool,
    outliers: Tensor | None = None,
    basis: Tensor | None = None,
    piecewise: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend from a step's queries to the slots of a cache: ``budgeted_attention``, in plain ATen.

    ``query`` is [N, H * G, D] at ``query_positions`` [B, T]. ``keys`` and ``values`` are runs of
    slots [B, H, S_i, W], read as if joined; with ``bits`` they are packed integers and have
    scales, and perhaps ``residuals``, or ``outliers`` [B, H, S, n] along a ``basis``.
    ``key_positions`` and ``bias`` are [B, H, S], and ``mask`` comes from ``slot_mask``. Returns the
    output [N, H * G, Dv], the probabilities [B, H, G, T, S] and, with ``normalizer``, the scores'
    log-sum-exp [N, H * G]. With ``piecewise``, no copy of all the keys or values is made.
    """
    rows, tokens = query_positions.shape
    heads = keys[0].shape[1]
    dtype = precise(query.dtype)
    group = query.shape[1] // heads

    q = (query.to(dtype) * scale).reshape(rows, tokens, heads, group, query.shape[2])
    q = q.permute(0, 2, 3, 1, 4)  # [B, H, G, T, D]
    dot = DOT_KEYS_PIECEWISE if piecewise else dot_keys
    parts = [dot(q, k, key_scales[run] if bits else None, bits) for run, k in enumerate(keys)]
    scores = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if outliers is not None and basis is not None:
        scores = scores + by_group(q @ basis.mT[:, None], outliers.mT)
    if residuals is not None:
        scores = scores + corrections(q, query_positions[:, :1], residuals, key_positions)

    if score != "score":  # the formula is not the identity
        at_query, at_key = _crossed(query_positions, key_positions)
        variables = {"score": scores, "query": at_query.long(), "key": at_key.long()}
        head_shape = (heads, group, 1, 1)
        if HEAD.name in score:
            variables[HEAD.name] = torch.arange(heads * group, device=q.device).reshape(head_shape)
        scores = evaluate(parse(score), variables, tables, head_shape)
        # A formula need not be defined for keys that it never sees, and NaN would survive the mask.
        scores = torch.where(mask < 0, HIDDEN, scores.clamp_min(HIDDEN))
    scores = scores + mask
    # The bias is not added to the mask: ONNX Runtime would compute all layers' sums at the start.
    if bias is not None:
        scores = scores + bias[:, :, None, None, :]
    p = scores.softmax(-1)

    shares = [p] if len(values) == 1 else p.split([v.shape[2] for v in values], -1)
    mix = MIX_VALUES_PIECEWISE if piecewise else mix_values
    parts = [
        mix(shares[run], v, value_scales[run] if bits else None, bits)
        for run, v in enumerate(values)
    ]
    output = sum(parts[1:], parts[0])

    def by_token(x: Tensor) -> Tensor:  # [B, H, G, T, W] -> [N, H * G, W]
        return x.permute(0, 3, 1, 2, 4).reshape(rows * tokens, heads * group, x.shape[-1])

    if normalizer:
        return by_token(output), p, by_token(scores.logsumexp(-1, True))[..., 0]
    return by_token(output), p, query.new_empty(0, dtype=dtype)


def attend_piecewise(**operands: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Compute ``budgeted_attention`` in ATen without a copy of all the keys, as a GPU must."""
    return attend(**operands, piecewise=True)


BUDGETED_ATTENTION = as_node("budgeted_attention", attend)
