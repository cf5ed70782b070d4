"""Prove each attention causal, find its window, and take both out of its score formula.

    attention(score="where(bitwise_and(le(key, query), gt(key, sub(query, 8))),
                           mul(score, 0.25), -inf)")
    ->  attention(score="score", scale=0.25, causal=True, window=8)

A *score formula* says what an attention does to one score before the softmax, in terms of the raw
``score`` and the positions ``query`` and ``key`` (``ops/formula.py``).

An attention is causal if its formula hides every key at a negative distance ``query - key``. If it
also hides all keys from some distance on, that distance is the window. What the formula does to the
keys between the two stays in it. A *span* is the chunk length of chunked attention.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops import formula as formulas
from sh_compile.ops.attention import attention
from sh_compile.ops.formula import KEY, LENGTH, QUERY, SCORE, Apply, Formula, Number, rewrite, walk
from ..analysis.algebra import call
from ..analysis.masks import FAR, MaskProver, depends_on_distance_alone, first_empty_row
from ..analysis.positions import PROBED, table_ends
from ..ir import facts, graphs
from ..ir.graphs import refusal
from ..ir.nodes import EXAMPLE_LENGTH, site_form

# A table counts as linear if its second differences are within so many epsilons of its scale.
LINEAR_WITHIN = 8


def lift_masks(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, attention):
        form = site_form(node)
        formula = formulas.parse(form.score)
        tables = [graphs.attribute(gm, n) for n in form.tables]
        reason = f"the mask or bias table of {graphs.module_path(node)} ends there"
        for tokens in table_ends(formula, tables):
            facts(gm).limit_length(tokens, reason)
        formula = _cut_from_start(formula, tables)
        prover = MaskProver(formula, tables)
        if not prover.hides(near=-FAR, far=-1):
            raise refusal(node, "its attention is not causal: only a decoder can be given a cache")
        if prover.hides(near=0, far=0):
            raise refusal(node, "its attention hides each token from itself")
        span = prover.find_span()
        window = prover.find_window()
        # An *indexer* rates the keys for each query in learned sparse attention, and the query
        # attends only to the best. The cache would have dropped keys outside the window that the
        # model's indexer still rates.
        if form.selected and (span or window < FAR):
            raise refusal(node, "its indexer rates keys that its window hides")
        score = prover.assume(0, window - 1, span, same_span=True)
        score = _drop_length(node, score, tables)
        if not prover.shows_own_key(span):
            _limit_to_rows_with_a_key(gm, node, _ending_at_query(formula), tables)
        score, scale = _peel_scale(score)
        score, used = _renumber_tables(score)
        kept = [form.tables[i] for i in used]
        bounded = window if window < FAR else None
        lifted = {"scale": scale, "causal": True, "window": bounded, "span": span}
        node.kwargs = {**node.kwargs, "score": repr(score), "tables": kept, **lifted}
    return graphs.finish(gm)


def _limit_to_rows_with_a_key(
    gm: fx.GraphModule, node: Node, formula: Formula, tables: Sequence[Tensor]
) -> None:
    """Limit the length to the position of the first query that sees no key.

    For such a query a model gives zeros, NaN, or even a mean over future tokens. No cache can give
    that.
    """
    longest = facts(gm).longest
    if (tokens := first_empty_row(formula, tables, min(longest, PROBED))) < EXAMPLE_LENGTH:
        raise refusal(node, "its mask hides every key from some query")
    if tokens < longest:
        module = graphs.module_path(node)
        facts(gm).limit_length(tokens, f"the mask of {module} may leave a query no key from there")


def _cut_from_start(formula: Formula, tables: Sequence[Tensor]) -> Formula:
    """Read ``table[-T:, -T:]`` as ``table[:T, :T]``, where each diagonal holds one value."""

    def rule(part: Formula) -> Formula:
        if isinstance(part, Apply) and part.op == "table" and LENGTH in walk(part):
            if depends_on_distance_alone(part, tables):
                return Apply("table", (*part.args[:-2], QUERY, KEY))
        return part

    return rewrite(formula, rule)


def _drop_length(node: Node, formula: Formula, tables: Sequence[Tensor]) -> Formula:
    """Take the sequence's length out of a formula, or refuse the model.

    A cache cannot know how long the sequence will get. The length is harmless in one place: as the
    offset into a linear bias that is added, as in ALiBi's ``bias[-T:]``. There it shifts all of a
    query's scores alike, which the softmax ignores. So the sequence may as well end at the query.
    """
    if LENGTH not in walk(formula):
        return formula
    if isinstance(formula, Apply) and formula.op == "add":
        return call("add", *(_drop_length(node, term, tables) for term in formula.args))
    if isinstance(formula, Apply) and formula.op == "table" and isinstance(formula.args[0], int):
        *others, last = formula.args[1:]
        table = tables[formula.args[0]]
        noise = LINEAR_WITHIN * torch.finfo(table.dtype).eps if table.is_floating_point() else 0.0
        shift = last.args[1] if isinstance(last, Apply) and last.op == "add" else None
        if (
            last == Apply("add", (KEY, shift))  # type: ignore[arg-type]
            and not {QUERY, KEY, SCORE} & set(walk(shift))  # type: ignore[arg-type]
            and not any(LENGTH in walk(index) for index in others)
            and table.double().diff(n=2).abs().max() <= noise * table.double().abs().max()
        ):
            return _ending_at_query(formula)
    raise refusal(node, "its attention scores depend on the length of the whole sequence")


def _ending_at_query(formula: Formula) -> Formula:
    return rewrite(formula, lambda f: call("add", QUERY, 1) if f == LENGTH else f)


def _peel_scale(formula: Formula) -> tuple[Formula, float]:
    """Move a factor on the raw score to the queries, which are far fewer numbers."""
    parts = list(walk(formula))
    scaled = [p for p in parts if isinstance(p, Apply) and p.op == "mul" and p.args[0] == SCORE]
    if len(set(scaled)) != 1 or len(scaled) != parts.count(SCORE):
        return formula, 1.0
    if not isinstance(scale := scaled[0].args[1], Number):
        return formula, 1.0
    return rewrite(formula, lambda f: SCORE if f == scaled[0] else f), float(scale)


def _renumber_tables(formula: Formula) -> tuple[Formula, list[int]]:
    """Number the tables that a formula still reads from 0. Return it, and their old numbers."""
    used: list[int] = []

    def rule(part: Formula) -> Formula:
        if isinstance(part, Apply) and part.op == "table" and isinstance(part.args[0], int):
            used.append(part.args[0])
            return Apply("table", (len(used) - 1, *part.args[1:]))
        return part

    return rewrite(formula, rule), used
