"""Bring each attention of a decoder to its encoder's output to one ``cross_attention`` node.

    softmax(q @ keys(source).mT * 0.25) @ values(source)
    ->  cross_attention(q, keys(source), values(source), None, 0.25)

``source`` is an example of the encoder's output, which the frontend has stored in the model. A
later pass replaces the node's keys and values by inputs of the graph. The example must then be
gone, so a model that reads it in any other way is refused. The argument None is for the bias that
hides the encoder's padding.
"""

from torch import fx
from torch.fx import Node

from sh_compile.ops.cross_attention import EXAMPLE_SOURCE, cross_attention
from sh_compile.ops.formula import QUERY, SCORE, Formula
from ..analysis.algebra import affine
from ..analysis.elements import Elements
from ..analysis.indices import Index, broadcast
from ..analysis.masks import FAR, MaskProver
from ..ir import before, graphs
from ..ir.graphs import refusal
from ..ir.nodes import TOKENS, UNIT, arguments, aten, dtype, op, sizes, source

UNKNOWN = "it reads the encoder's output, other than by plain attention"


def match_cross_attention(gm: fx.GraphModule) -> fx.GraphModule:
    examples = [n for n in gm.graph.find_nodes(op="get_attr") if n.target == EXAMPLE_SOURCE]
    if not examples:
        return gm
    tokens = graphs.placeholder(gm, "tokens")
    varying = graphs.descendants(gm, [tokens], sizes=True)
    fixed = graphs.descendants(gm, examples) - varying  # computed from the example alone
    from_tokens = graphs.descendants(gm, [tokens])
    found = {}
    for node in gm.graph.nodes:
        if op(node) == "scaled_dot_product_attention" and node.args[2] in fixed:
            found[node] = _sdpa(node, Elements(gm, from_tokens, varying, lambda *_: None))
        elif (
            op(node) in ("matmul", "bmm")
            and node.args[1] in fixed
            and _softmax_behind(source(node))
        ):
            found[node] = _spelled_out(gm, node, from_tokens, varying)
    for node, (query, keys, values, scale) in found.items():
        *_, heads, count, width = sizes(query)
        if keys not in fixed or count != TOKENS or any(s != UNIT for s in sizes(query)[:-3]):
            raise refusal(node, UNKNOWN)
        with before(gm, node) as emit:
            if op(node) != "scaled_dot_product_attention":  # a matmul has them transposed
                keys = emit(aten.transpose.int, keys, -1, -2)
            keys, values = (emit.reshape(x, [1, *sizes(x)[-3:]]) for x in (keys, values))
            query = emit.time_first(query, [heads.fixed, width.fixed])
            fake_query = query.meta["val"]
            like = fake_query.new_empty((*fake_query.shape[:2], sizes(values)[3].fixed))
            output = emit.shaped(like, cross_attention, query, keys, values, None, scale)
            node.replace_all_uses_with(emit.reshape(emit.permute(output, [1, 0, 2]), sizes(node)))
    graphs.finish(gm)
    varying = graphs.descendants(gm, [tokens], sizes=True)
    for node in graphs.descendants(gm, examples) - varying:
        readers = [n for n in node.users if n in varying and n.target is not cross_attention]
        if readers:
            raise refusal(readers[0], UNKNOWN)
    return gm


def _formulas(elements: Elements, x: Node, keys: int) -> set[Formula]:
    """Return the distinct entries of scores or a mask [..., heads, tokens, keys], as formulas.

    The example has few keys, so each is read on its own. Plain attention has one formula for all.
    """
    heads = range(sizes(x)[-3].fixed if len(sizes(x)) > 2 else 1)
    indices = (broadcast((0, head, QUERY, key), x) for head in heads for key in range(keys))
    return {MaskProver(elements.at(x, index), elements.tables).assume(0, FAR) for index in indices}


def _sdpa(node: Node, elements: Elements) -> tuple[Node, Node, Node, float]:
    """Return an SDPA's query, keys, values and scale. Its mask must hide nothing."""
    named = arguments(node)
    query = named["query"]
    keys = named["key"]
    mask = named["attn_mask"]
    if mask is not None:
        shown = _formulas(elements, mask, sizes(keys)[-2].fixed)
        if shown != {0 if dtype(mask).is_floating_point else True}:
            raise refusal(node, UNKNOWN)
    if named["is_causal"] or named["dropout_p"] or len(sizes(query)) < 3:
        raise refusal(node, UNKNOWN)
    scale = sizes(query)[-1].fixed ** -0.5 if named["scale"] is None else named["scale"]
    return query, keys, named["value"], scale


def _softmax_behind(node: Node) -> Node | None:
    """Return the softmax over the last dimension of which a node is a cast or a reshape."""
    while op(node) in ("_to_copy", "reshape"):
        node = source(node)
    is_over_keys = op(node) == "softmax" and arguments(node)["dim"] == len(sizes(node)) - 1
    return node if is_over_keys else None


def _spelled_out(
    gm: fx.GraphModule, node: Node, from_tokens: set[Node], varying: set[Node]
) -> tuple[Node, Node, Node, float]:
    """Return the query, transposed keys, values and scale of ``softmax(q @ k * scale) @ v``."""
    matmuls: set[Node] = set()

    def leaf(x: Node, index: Index) -> Formula | None:
        if op(x) not in ("matmul", "bmm"):
            return None
        matmuls.add(x)
        return SCORE

    softmax = _softmax_behind(source(node))
    assert softmax is not None
    scores = source(softmax)
    elements = Elements(gm, from_tokens, varying, leaf)
    formulas = _formulas(elements, scores, sizes(scores)[-1].fixed)
    terms = affine(formulas.pop()) or {}
    if formulas or set(terms) != {SCORE} or len(matmuls) != 1 or len(sizes(scores)) < 3:
        raise refusal(node, UNKNOWN)
    (matmul,) = matmuls
    return source(matmul), source(matmul, 1), source(node, 1), terms[SCORE]
