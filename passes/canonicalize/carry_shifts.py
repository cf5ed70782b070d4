"""Write each shift or short causal convolution along the tokens in terms of ``previous``.

    cat([x[:1], x[1:] + x[:-1]])     ->     where(arange(T) < 1, x, x + previous(x))
    conv1d(pad(x, [1, 0]), W)               sum(stack([previous(x), x]) * W)

``previous(x)`` gives each token the vector of the token before it. When tokens come a few at a
time, that needs only one vector of state, which ``lift_positions`` adds.

A shift that reads later tokens, or that ``entries.py`` cannot follow, stays as it is.
``verify_locality`` then refuses the model.
"""

import contextlib

from torch import fx
from torch.fx import Node

from ..analysis.mixing import mixes_time
from ..ir import Emitter, before, graphs, origin
from ..ir.nodes import TOKENS, op, sizes, time_dims
from .entries import Entries, Reading, UnreadableError


def carry_shifts(gm: fx.GraphModule) -> fx.GraphModule:
    tokens = graphs.placeholder(gm, "tokens")
    from_tokens = graphs.descendants(gm, [tokens])
    if not (shifts := [n for n in gm.graph.nodes if n in from_tokens and _ends_shift(n)]):
        return gm
    entries = Entries(Emitter(gm, origin(tokens)), graphs.descendants(gm, [tokens], sizes=True))
    for node in shifts:
        with before(gm, node) as entries.emit, contextlib.suppress(UnreadableError):
            new = entries.anew(node, Reading(dim=time_dims(node)[0], shift=0))
            entries.varying |= {new}
            node.replace_all_uses_with(new)
    return graphs.finish(gm)


def _ends_shift(node: Node) -> bool:
    """Return whether a node has an entry for each token, made by moving entries along time."""
    if len(dims := time_dims(node)) != 1 or sizes(node)[dims[0]] != TOKENS:
        return False
    moves = ("slice", "cat", "pad", "constant_pad_nd", "slice_scatter", "conv1d")
    return op(node) in moves and mixes_time(node)
