"""Make the embeddings step: a step graph for inputs other than ids, and for hidden states.

    x = embedding(tokens)               x = where(tokens < 0, vectors[-1 - tokens], embedding(...))
    rotary(positions)           ->      rotary(positions + offsets)
    cross_attention(q, example...)      cross_attention(q, source_keys, source_values, source_bias)
    return head(h)                      return cat([head(h), h], 1)

A *step graph* runs on a few new tokens of each row of a batch. This variant also takes input
embeddings, which negative ids point to; offsets of the rotary positions, as for M-RoPE; and an
encoder's keys and values. It is a graph of its own, so that a step on ids alone pays for none of
this.
"""

from torch import fx
from torch.fx import Node

from sh_compile.layout import HIDDEN, OptionalInputs, OptionalIO
from sh_compile.ops.cross_attention import cross_attention
from ..analysis.boundaries import find_cuts
from ..ir import Emitter, before, facts, graphs, steps
from ..ir.nodes import aten, dtype, source


def add_optional_io(
    gm: fx.GraphModule, optional_io: OptionalIO, apart: bool = False
) -> fx.GraphModule:
    """Add the inputs ``vectors`` and ``offsets``, and use whatever ``optional_io`` gives a size.

    With ``apart``, the hidden states are returned beside the new state, and not joined to the
    logits.
    """
    cuts = find_cuts(gm)
    tokens = steps.inputs(gm).tokens
    vectors, offsets = (graphs.add_input(gm, name) for name in OptionalInputs._fields[:2])
    assert all(cut for cut, size in zip(cuts, optional_io, strict=False) if size), (
        "a pass hid a module boundary"
    )
    facts(gm).fake_mode = None  # the new inputs have sizes that the trace does not know
    facts(gm).optional_io = optional_io
    if optional_io.width and (x := cuts.embedded):
        # The token embedding still runs on every id, so it must not see a negative one.
        packed = next(user for user in tokens.users if user.target is aten.reshape.default)
        with before(gm, packed) as emit:
            packed.replace_input_with(tokens, emit(aten.clamp_min.default, tokens, 0))
        with before(gm, x.next) as emit:
            either = _given_or(emit, x, tokens, vectors)
        x.replace_all_uses_with(either, lambda user: user is not either)
    if optional_io.axes and (at := cuts.positions):
        with before(gm, at.next) as emit:
            by_axis = emit(aten.unsqueeze.default, emit(aten.t.default, offsets), 1)
            rotary = tuple(facts(gm).boundaries.rotary)
            moved = emit(aten.add.Tensor, at, by_axis)
            at.replace_all_uses_with(
                moved, lambda n: n is not moved and graphs.module_path(n) in rotary
            )
    if optional_io.hidden and (hidden := cuts.hidden):
        logits, updates = steps.results(gm)
        with before(gm, gm.graph.output_node()) as emit:
            hidden = emit(aten.reshape.default, hidden, [-1, optional_io.hidden])
            if apart:
                steps.set_results(gm, logits, updates | {HIDDEN: hidden})
            else:
                steps.set_results(gm, emit(aten.cat.default, [logits, hidden], 1), updates)
    if optional_io.sources:
        _take_encoder_kv(gm, optional_io)
    return graphs.finish(gm)


def _take_encoder_kv(gm: fx.GraphModule, optional_io: OptionalIO) -> None:
    """Give each cross-attention its keys, values and padding bias from new inputs."""
    bias, *arrays = [graphs.add_input(gm, name) for name in optional_io.source_dims()]
    sites = graphs.find(gm, cross_attention)
    for site, keys, values in zip(sites, arrays[::2], arrays[1::2], strict=True):
        # The arguments are the query, the keys, the values, the bias and the scale.
        for position, given in ((1, keys), (2, values)):
            given.meta["val"] = source(site, position).meta["val"]
            site.update_arg(position, given)
        site.update_arg(3, bias)


def _given_or(emit: Emitter, x: Node, tokens: Node, vectors: Node) -> Node:
    """Add the choice between ``x`` and, where an id is negative, the row of ``vectors``."""
    tokens = emit(aten.reshape.default, tokens, [1, -1])
    numbers = emit(aten.clamp_min.default, emit(aten.rsub.Scalar, tokens, -1), 0)
    given = emit.cast(emit(aten.embedding.default, vectors, numbers), dtype(x))
    is_given = emit(aten.unsqueeze.default, emit(aten.lt.Scalar, tokens, 0), 2)
    return emit.shaped(x.meta["val"], aten.where.self, is_given, given, x)
