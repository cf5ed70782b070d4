"""Make a model that returns logits for its last position only return them for all positions.

    head(x[:, -1])     ->     head(x.reshape(T, ...))

The T tokens take the place of the batch of one. ``verify_locality`` then checks the head as it
checks everything else. After this pass, every graph's logits are [tokens, vocabulary].
"""

from torch import fx
from torch.fx import Node

from ..ir import before, graphs
from ..ir.graphs import refusal
from ..ir.nodes import TOKENS, UNIT, Size, arguments, measure, op, sizes, source, time_dims


def widen_logits(gm: fx.GraphModule) -> fx.GraphModule:
    output = gm.graph.output_node()
    if not time_dims(source(output)):
        last = next((n for n in reversed(gm.graph.nodes) if _takes_last(gm, n)), None)
        if last is None:
            raise refusal(source(output), "the output is not logits for each position, or the last")
        _widen(gm, last)
    *rest, vocabulary = sizes(source(output))
    if [size for size in rest if size != UNIT] != [TOKENS] or vocabulary.per_token:
        reason = "the output is not logits of shape [batch, tokens, vocabulary]"
        raise refusal(source(output), reason)
    with before(gm, output) as emit:
        output.args = (emit.reshape(source(output), [TOKENS, vocabulary]),)
    return graphs.finish(gm)


def _takes_last(gm: fx.GraphModule, node: Node) -> bool:
    """Return whether a node is ``x[:, -1]``, ``x[:, -1:]`` or ``x[:, [-1]]`` along the tokens."""
    if op(node) not in ("select", "slice", "index") or time_dims(node):
        return False
    if len(dims := time_dims(source(node))) != 1:
        return False
    named = arguments(node)
    rank = len(sizes(source(node)))
    if op(node) == "index":
        *skipped, index = named["indices"]
        varies = any(n.op == "placeholder" for n in graphs.ancestors([index]))
        if skipped != [None] * dims[0] or varies:
            return False
        return graphs.compute(gm, index).flatten().tolist() == [-1]
    start = named.get("index", named.get("start"))
    from_end = isinstance(start, Node) and measure(start.meta["val"]) == Size(1, -1)  # T - 1
    return named["dim"] % rank == dims[0] and (start == -1 or from_end)


def _of_one_token(node: Node) -> tuple[int, ...]:
    """Return the shape of a node for the last token, without its batch of one."""
    shape = tuple(size.fixed for size in sizes(node))
    return shape[1:] if shape[0] == 1 else shape


def _widen(gm: fx.GraphModule, last: Node) -> None:
    """Make all nodes after ``last`` again, for all tokens, so that they get their new shapes."""
    head = sorted(graphs.descendants(gm, [last]) - {last, gm.graph.output_node()})
    with before(gm, last) as emit:
        wide = emit.time_first(source(last), _of_one_token(last))
        last.replace_all_uses_with(wide)
    for node in head:
        with before(gm, node) as emit:
            if op(node) == "reshape":
                new = emit.reshape(source(node), [TOKENS, *_of_one_token(node)])
            else:
                new = emit(node.target, *node.args, **node.kwargs)  # type: ignore[arg-type]
        node.replace_all_uses_with(new)
