"""For calibration: cut the attention sites out of a step graph, to replay each on recorded inputs.

    logits = model(tokens)     ->     logits = cat(attention(Q[tokens], K[tokens], V[tokens]), ...)

A *site* is one attention operation in the graph, usually one for each layer. A *step graph* runs on
a few new tokens of each row of a batch. Q, K and V are a site's inputs, recorded in a run that
evicted nothing.

A "token" is then the number of a row of the recordings, and its "logits" are the outputs of all
sites. With a cache, the result shows what eviction costs each site when all the others are exact.
"""

import operator
from collections.abc import Sequence

from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.attention import attention
from ..ir import before, facts, graphs, steps
from ..ir.nodes import aten, source


def isolate_sites(gm: fx.GraphModule, recordings: Sequence[Sequence[Tensor]]) -> fx.GraphModule:
    """Make each site read its inputs from ``recordings``, whose tensors the graph shares."""
    facts(gm).fake_mode = None
    replayed: dict[Node, Node] = {}
    outputs = []
    for site, tensors in zip(graphs.find(gm, attention), recordings, strict=True):
        with before(gm, site) as emit:
            rows = emit(aten.reshape.default, steps.inputs(gm).tokens, [-1])
            for number, tensor in enumerate(tensors):
                if (old := source(site, number)) not in replayed:
                    table = emit.constant("recording", tensor)
                    like = old.meta["val"]
                    replayed[old] = emit.shaped(like, aten.index_select.default, table, 0, rows)
            site.args = tuple(replayed[source(site, number)] for number in range(len(tensors)))
        with before(gm, site.next) as emit:
            output = emit.shaped(site.meta["val"][0], operator.getitem, site, 0)
            outputs.append(emit(aten.flatten.using_ints, output, 1))
    with before(gm, gm.graph.output_node()) as emit:
        joined = emit(aten.cat.default, outputs, 1)
        picked = emit(aten.index_select.default, joined, 0, steps.inputs(gm).pick)
    steps.set_results(gm, picked, {})
    graphs.finish(gm)
    # Nothing reads the state of recurrent layers any more.
    for state in facts(gm).recurrent:
        gm.graph.erase_node(graphs.placeholder(gm, state.name))
    facts(gm).recurrent = ()
    return graphs.finish(gm)
