"""Finding where a captured graph shows that the model's Python code asked for a tensor's values.

An export keeps ``x.item()`` as a node with a symbolic result, which the passes cannot use. Two such
questions are harmless: an assertion that holds whatever the tokens are, and the counts at which
sorted tokens are cut into groups, which the pass ``unsort_experts`` judges. Any other raises a
refusal. The tracer then tries again, with ``questions.py`` to give the answers.
"""

import math
import operator

import torch
from torch import fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..passes import descendants, is_selected, op, refusal, source
from .tracing import ASKS_FOR_VALUES


def refuse_questions(gm: fx.GraphModule, tokens: Node | None = None) -> None:
    """Refuse a graph in which Python code has asked for a value that it goes on to use."""
    varying = descendants(gm, [tokens] if tokens else [], sizes=True)
    for node in gm.graph.nodes:
        if op(node) in ("item", "_local_scalar_dense"):
            cuts = node in varying and any(op(user) == "split_with_sizes" for user in node.users)
            asks = not cuts and not all(_always_holds(user, node) for user in node.users)
        elif op(node) == "index" and is_selected(node):
            asks = varying.isdisjoint(node.all_input_nodes[1:])  # its mask is a constant
        else:
            asks = op(node).startswith("_unique")
        if asks:
            raise refusal(node, ASKS_FOR_VALUES)


def _always_holds(test: Node, number: Node) -> bool:
    """Return whether a node is what is left of ``assert number <= bound``, which cannot fail."""
    if test.target is not operator.le or test.args[0] is not number or test.users:
        return False
    most = upper_bound(source(number))
    bound = fx.map_arg(test.args[1], lambda x: x.meta["val"])
    return most is not None and statically_known_true(most <= bound)  # type: ignore[operator, arg-type]


def upper_bound(x: Node) -> int | torch.SymInt | None:
    """Return a bound on each entry of a count, such as ``mask.sum()``, or None for other nodes."""
    if (kind := getattr(x.meta["val"], "dtype", None)) == torch.bool:
        return 1
    if kind != torch.int64 or op(x) not in ("sum", "max", "amax", "to", "_to_copy"):
        return None
    if len(x.all_input_nodes) != 1 or (most := upper_bound(source(x))) is None:
        return None
    if op(x) != "sum":
        return most
    terms = math.prod(source(x).meta["val"].shape) // math.prod(x.meta["val"].shape)
    return most * terms
