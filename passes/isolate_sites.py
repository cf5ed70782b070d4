"""Cut the attention sites out of a step graph, to replay each on recorded inputs.

    logits = model(tokens)     ->     logits = cat(attention(Q[tokens], K[tokens], V[tokens]), ...)

A "token" is then a row of the recordings, and its "logits" are the outputs of all sites. With a
cache, the result shows what eviction costs each site when all the others are exact.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import Tensor, fx
from torch.fx import Node

from sh_compile.ops.attention import attention

from . import graphs, steps
from .graphs import aten, source


def isolate_sites(gm: fx.GraphModule, recordings: Sequence[Sequence[Tensor]]) -> fx.GraphModule:
    """``recordings`` has each site's queries, keys and values. The new graph shares them."""
    gm = graphs.clone(gm)
    gm.meta.pop("fake_mode", None)
    replayed: dict[Node, Node] = {}
    outputs = []
    for site, tensors in zip(graphs.find(gm, attention), recordings, strict=True):
        with graphs.before(gm, site) as emit:
            rows = emit(aten.reshape.default, graphs.placeholder(gm, "tokens"), [-1])
            for number, tensor in enumerate(tensors):
                if (old := source(site, number)) not in replayed:
                    table = emit.constant("recording", tensor)
                    replayed[old] = emit.shaped(
                        old.meta["val"], aten.index_select.default, table, 0, rows
                    )
            site.args = tuple(replayed[source(site, number)] for number in range(3))
        with graphs.before(gm, site.next) as emit:
            output = emit.shaped(site.meta["val"][0], operator.getitem, site, 0)
            outputs.append(emit(aten.flatten.using_ints, output, 1))
    with graphs.before(gm, gm.graph.output_node()) as emit:
        joined = emit(aten.cat.default, outputs, 1)
        picked = emit(aten.index_select.default, joined, 0, graphs.placeholder(gm, "pick"))
    gm.graph.output_node().args = (picked,)
    carried = gm.meta["carried"]
    steps.begin(gm)
    graphs.finish(gm)
    for tensor in carried:
        gm.graph.erase_node(graphs.placeholder(gm, tensor.name))
    return graphs.finish(gm)
