"""Bring each indexer of learned sparse attention to one node, for ``match_attention`` to find.

    keys = pool(ending_runs(x, 2))                 keys = pool(stack([previous(x), x]))
    ratings = weights @ relu(q @ keys.mT / 4)  ->  indexer(q, keys, weights, selected=8, run=2)
    best_keys(ratings, counts, 8, 2)

An *indexer* rates the keys for each query in learned sparse attention, and the query attends only
to the best. Some rate a *run* of adjacent tokens by one pooled key. The frontend has put
``ending_runs`` and ``best_keys`` in the place of transformers' helpers, and ``ops/selection.py``
defines them. Only the order of the ratings matters, so positive factors are left out.
"""

import torch
from torch import fx
from torch.fx import Node

from sh_compile.ops.selection import BEST_KEYS, ENDING_RUNS, indexer
from sh_compile.ops.shifts import previous
from ..analysis.positions import counts_positions, sums_over_time
from ..ir import Emitter, before, facts, graphs
from ..ir.graphs import refusal
from ..ir.nodes import (
    EXAMPLE_LENGTH,
    TOKENS,
    UNIT,
    arguments,
    aten,
    dtype,
    is_size,
    named_dims,
    op,
    sizes,
    source,
)

OTHER_RATINGS = "its indexer does not rate keys by a weighted sum of relu(query . key)"


def match_indexers(gm: fx.GraphModule) -> fx.GraphModule:
    for node in graphs.find(gm, BEST_KEYS):
        ratings, counts, selected, run = arguments(node).values()
        _check_unpadded(gm, node, counts)
        queries, keys, weights = _operands(ratings)
        _check_pooled(keys, run)
        with before(gm, node) as emit:
            heads, width = (size.fixed for size in sizes(queries)[2:])
            if weights is None:
                like = {"dtype": dtype(queries), "device": facts(gm).device}
                weights = emit(aten.full.default, [emit.size(TOKENS), heads], 1, **like)
            shapes = (queries, (heads, width)), (keys, (1, width)), (weights, (heads, 1))
            vectors = [emit.time_first(x, shape) for x, shape in shapes]
            taken = emit.shaped(node.meta["val"][0], indexer, *vectors, selected=selected, run=run)
            node.replace_all_uses_with(emit(aten.unsqueeze.default, taken, 0))
    for node in graphs.find(gm, ENDING_RUNS):
        with before(gm, node) as emit:
            node.replace_all_uses_with(_ending_runs(emit, *arguments(node).values()))
    return graphs.finish(gm)


def _check_unpadded(gm: fx.GraphModule, node: Node, counts: Node) -> None:
    """Refuse the model unless ``counts``, the real tokens before each place, is 0, 1, 2, ..."""
    tokens = torch.zeros(1, EXAMPLE_LENGTH, dtype=torch.int64, device=facts(gm).device)
    from_tokens = counts in graphs.descendants(gm, [graphs.placeholder(gm, "tokens")])
    if from_tokens or graphs.compute(gm, counts, tokens).tolist() != [[*range(EXAMPLE_LENGTH + 1)]]:
        raise refusal(node, "its indexer is told that some tokens are padding")


def _operands(ratings: Node) -> tuple[Node, Node, Node | None]:
    """Return the queries [1, T, I, D], keys [1, 1, D, T] and any weights [1, T, 1, I].

    The indexer has I heads of width D.
    """
    total = _unscaled(ratings)
    weights = None
    if op(total) == "matmul" and sizes(source(total))[:3] == [UNIT, TOKENS, UNIT]:
        weights = source(total)
        by_head = source(total, 1)
    elif op(total) == "sum" and named_dims(total) == [2]:
        by_head = source(total)
    else:
        raise refusal(total, OTHER_RATINGS)
    if op(relu := _unscaled(by_head)) != "relu":
        raise refusal(relu, OTHER_RATINGS)
    if op(product := _unscaled(source(relu))) != "matmul" or sizes(product) != sizes(by_head):
        raise refusal(product, OTHER_RATINGS)
    queries = source(product)
    keys = source(product, 1)
    heads, width = sizes(queries)[-2:]
    has_one_key_head = sizes(keys) == [UNIT, UNIT, width, TOKENS]
    if sizes(queries) != [UNIT, TOKENS, heads, width] or not has_one_key_head:
        raise refusal(product, OTHER_RATINGS)
    return queries, keys, weights


def _unscaled(node: Node) -> Node:
    """Step back over positive factors, casts that do not round, and squeezes."""
    if op(node) in ("mul", "div"):
        is_positive = isinstance(factor := node.args[1], int | float) and factor > 0
        keeps_order = is_positive and not node.kwargs.get("rounding_mode")
    elif op(node) == "_to_copy":
        keeps_order = torch.promote_types(dtype(source(node)), dtype(node)) == dtype(node)
    else:
        keeps_order = op(node) == "squeeze"
    return _unscaled(source(node)) if keeps_order else node


def _check_pooled(keys: Node, run: int) -> None:
    """Refuse a pooled key that depends on more than its run's vectors, such as on its position.

    The model makes one key for each run, and the rewritten graph one for each token. So a position
    would count runs in the model, and tokens in the graph.
    """

    def inputs(node: Node) -> list[Node]:
        return [] if is_size(node) or node.target is ENDING_RUNS else node.all_input_nodes

    for node in graphs.reachable([keys], inputs) if run > 1 else ():
        if node.op == "placeholder" or counts_positions(node) or sums_over_time(node):
            raise refusal(keys, "an index key is made of more than its run of tokens")
    runs = {n.args[1] for n in graphs.reachable([keys], inputs) if n.target is ENDING_RUNS}
    if (runs or {1}) != {run}:
        raise refusal(keys, "its indexer pools runs of one length, and selects runs of another")


def _ending_runs(emit: Emitter, x: Node, run: int) -> Node:
    """Give each token of [1, T, width] the run that ends at it: [1, T, run, width]."""
    members = [emit.time_first(x, [sizes(x)[2].fixed])]
    while len(members) < run:
        members.insert(0, emit.shaped(members[0].meta["val"], previous, members[0]))
    return emit(aten.unsqueeze.default, emit(aten.stack.default, members, 1), 0)
