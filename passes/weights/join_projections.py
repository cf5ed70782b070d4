"""Make one projection of those that read the same input. This copies their weights.

linear(x, Wq); linear(x, Wk); linear(x, Wv)     ->     split(linear(x, cat(Wq, Wk, Wv)))
"""

import operator

import torch
from torch import fx

from sh_compile.ops.checkpoint_weights import DEQUANTIZE_GROUPS
from ..analysis.projections import Projection, find_projections, is_router
from ..ir import before, graphs
from ..ir.nodes import aten, is_tensor, op, sizes, source


def join_projections(gm: fx.GraphModule, deferred: bool = False) -> fx.GraphModule:
    """Join the projections of each input into one.

    ``deferred`` leaves the ``cat`` in the graph, for an exporter to compute as it writes.
    """
    siblings: dict[object, list[Projection]] = {}
    for p in find_projections(gm):
        is_stored = p.matrix is not None
        is_quantized = deferred and p.weight.target is DEQUANTIZE_GROUPS
        if (is_stored or is_quantized) and p.owns_weight and is_tensor(p.node) and _owns_bias(p):
            siblings.setdefault((p.x, is_stored, p.bias is None, is_router(p)), []).append(p)
    for alike in siblings.values():
        if len(alike) > 1:
            _join(gm, alike, deferred)
    return graphs.finish(gm)


def _owns_bias(p: Projection) -> bool:
    """Tell whether a projection has no bias, or a stored one [outputs] that nothing else reads."""
    if p.bias is None or op(p.bias) != "get_attr" or len(p.bias.users) > 1:
        return p.bias is None
    return graphs.attribute(graphs.owner(p.node), p.bias).shape == (sizes(p.node)[-1].fixed,)


def _join(gm: fx.GraphModule, parts: list[Projection], deferred: bool) -> None:
    weights = [matrix for p in parts if (matrix := p.matrix) is not None]
    biases = [graphs.attribute(gm, p.bias).detach() for p in parts if p.bias is not None]
    vals = [p.node.meta["val"] for p in parts]
    widths = [int(val.shape[-1]) for val in vals]
    with before(gm, parts[0].node) as emit:
        if not weights:  # they came quantized, and stay so
            pieces = [_moved_here(gm, p.weight) for p in parts]
            first = pieces[0].meta["val"]
            whole_weight = first.new_empty(sum(widths), first.shape[1])
            joined = [emit.shaped(whole_weight, aten.cat.default, pieces)]
        elif deferred:
            whole_weight = torch.cat([weight.to("meta") for weight in weights])
            pieces = [emit.constant("part", weight) for weight in weights]
            joined = [emit.shaped(whole_weight, aten.cat.default, pieces)]
        else:
            joined = [emit.constant("joined_weight", torch.cat(weights))]
        if biases:
            joined.append(emit.constant("joined_bias", torch.cat(biases)))
        # An earlier join may have replaced the input, so it is read anew.
        x = source(parts[0].node)
        like = vals[0].new_empty((*vals[0].shape[:-1], sum(widths)))
        whole = emit.shaped(like, aten.linear.default, x, *joined)
        split = emit.shaped(vals, aten.split_with_sizes.default, whole, widths, -1)
        for number, p in enumerate(parts):
            p.node.replace_all_uses_with(emit.shaped(vals[number], operator.getitem, split, number))


def _moved_here(gm: fx.GraphModule, constant: fx.Node) -> fx.Node:
    """Copy a constant, and all that it is computed from, to where nodes are being added."""
    return gm.graph.node_copy(constant, lambda operand: _moved_here(gm, operand))
