"""The static verifier: outside attention, each token must be computed on its own.

    x + x.mean(-1, keepdim=True)     passes
    x + x.mean(1, keepdim=True)      is refused, because dimension 1 holds the tokens

That property lets the graph run on new tokens alone, and on the tokens of all rows packed into one
sequence. An operation is refused unless a rule in ``analysis/mixing.py`` shows, from its arguments,
that it mixes no time dimension. A *time dimension* is one whose size grows with T, the number of
tokens. This pass changes nothing in the graph.
"""

import torch
from torch import fx
from torch.fx import Node

from ..analysis.growing import growing_size, run_after_reshape
from ..analysis.mixing import mixed_dims, mixes_time
from ..analysis.positions import counts_positions, sums_over_time
from ..ir import graphs
from ..ir.graphs import refusal
from ..ir.nodes import (
    TOKENS,
    Size,
    arguments,
    is_size,
    named_dims,
    op,
    sizes,
    source,
    time_dims,
)

MIXES = "it mixes positions outside attention, which a cache of keys and values cannot reproduce"

# These may take the number of tokens as an argument, because it only gives their result's shape.
SHAPED_BY_LENGTH = frozenset({"reshape", "expand", "full", "repeat"})


def verify_locality(gm: fx.GraphModule) -> fx.GraphModule:
    # A time dimension may hold several entries for each token. A node's *run* is how many adjacent
    # entries belong to one token, or None if all tokens' entries are the same, as in `ones(2 * T)`.
    runs: dict[Node, int | None] = {graphs.placeholder(gm, "tokens"): 1}
    for node in gm.graph.nodes:
        if node.op != "call_function" or is_size(node):
            continue
        inputs = [n for n in node.all_input_nodes if n in runs]
        takes_length = any(_is_length(n) for n in node.all_input_nodes)
        if not inputs and not takes_length:
            continue
        size = _time_size(node)
        if takes_length and op(node) not in SHAPED_BY_LENGTH and not counts_positions(node):
            raise refusal(node, MIXES if inputs else "it depends on the length of the sequence")
        if op(node) == "full" and _is_length(node.args[1]):
            raise refusal(node, "it depends on the length of the sequence")
        run = _follow(node, inputs, runs, size) if inputs else _start(node)
        runs[node] = 1 if size == TOKENS else run
    return gm


def _is_length(node: object) -> bool:
    """Return whether a node is a Python number computed from the number of tokens."""
    symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(node, Node) and isinstance(node.meta.get("val"), symbolic)


def _time_size(node: Node) -> Size:
    """Return the size of a node's one time dimension. Two of them would pair tokens up."""
    if (size := growing_size(node)) is None:
        raise refusal(node, MIXES)
    return size


def _start(node: Node) -> int | None:
    """Return the run of a node that is made from constants and the number of tokens alone."""
    if op(node) == "repeat" and time_dims(node):
        dim = time_dims(node)[0] - len(sizes(node))
        return sizes(source(node))[dim].fixed if -dim <= len(sizes(source(node))) else None
    return None


def _follow(node: Node, inputs: list[Node], runs: dict[Node, int | None], size: Size) -> int | None:
    """Return a node's run from those of its ``inputs``, or refuse the model."""
    known = {run for n in inputs if (run := runs[n]) is not None}
    if len(known) > 1:
        raise refusal(node, MIXES)
    run = min(known, default=None)
    name = op(node)
    first = inputs[0]
    if name == "reshape":
        return None if run is None else _after_reshape(node, run, size)
    if name == "repeat":
        return run
    if name == "repeat_interleave" and isinstance(repeats := arguments(node)["repeats"], int):
        if named_dims(node, first) == time_dims(first):
            return run and run * repeats
    if any(_time_size(n) != size for n in inputs):
        raise refusal(node, MIXES)
    if sums_over_time(node):  # `lift_positions` carries its total from step to step
        return run
    if mixed_dims(node) is None:
        raise refusal(node, "it is not known to treat each position on its own")
    if mixes_time(node):
        raise refusal(node, MIXES)
    return run


def _after_reshape(node: Node, run: int, size: Size) -> int:
    if (after := run_after_reshape(node, run, size)) is None:
        raise refusal(node, MIXES)
    return after
