"""After the last node that has state, go on only with the tokens whose logits are asked for.

    head(mlp(x + attention(...)))     ->     head(mlp(x[pick] + attention(...)[pick]))

``pick`` is an input of the graph. A prefill usually asks for one token's logits, so this saves the
last MLP and the LM head for all the others.
"""

from torch import fx
from torch.fx import Node

from sh_compile.ops import slots
from sh_compile.ops.attention import attention
from sh_compile.ops.cross_attention import cross_attention
from sh_compile.ops.shifts import carry_previous
from ..ir import before, graphs, steps
from ..ir.nodes import TOKENS, aten, is_size, is_tensor, sizes, time_dims


def pick_logits(gm: fx.GraphModule) -> fx.GraphModule:
    pick = steps.inputs(gm).pick
    tail = _tail(gm)
    inputs = _inputs(tail) or [steps.results(gm)[0]]
    tail = tail or [gm.graph.output_node()]
    # In the tail, the number of tokens becomes the number of picked ones.
    lengths = graphs.find(gm, aten.sym_size.int)
    with before(gm, tail[0]) as emit:
        new = dict.fromkeys(lengths, emit(aten.sym_size.int, pick, 0))
        for node in filter(time_dims, inputs):
            new[node] = emit(aten.index_select.default, node, time_dims(node)[0], pick)
        for node in graphs.ancestors(filter(is_size, inputs)):
            if is_size(node) and node not in new:
                new[node] = gm.graph.node_copy(node, new.__getitem__)
    for user in tail:
        for old in new.keys() & set(user.all_input_nodes):
            user.replace_input_with(old, new[old])
    return graphs.finish(gm)


def _tail(gm: fx.GraphModule) -> list[Node]:
    """Return the most last nodes that have no state, and whose inputs can all be picked from."""
    nodes = list(gm.graph.nodes)[:-1]
    stateful = (attention, slots.running_sum, carry_previous, cross_attention)
    # A `call_module` node is a recurrent layer's loop.
    last = max(i for i, n in enumerate(nodes) if n.op == "call_module" or n.target in stateful)
    tails = (nodes[start:] for start in range(last + 1, len(nodes) + 1))
    return next(tail for tail in tails if all(map(_can_be_picked, _inputs(tail))))


def _inputs(nodes: list[Node]) -> list[Node]:
    return sorted({x for node in nodes for x in node.all_input_nodes} - set(nodes))


def _can_be_picked(node: Node) -> bool:
    if is_size(node) or node.op == "get_attr":
        return True
    return is_tensor(node) and [s for s in sizes(node) if s.per_token] in ([], [TOKENS])
