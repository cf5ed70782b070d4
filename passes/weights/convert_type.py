"""Compute in another floating type. Each weight is converted where it is read, and not kept.

linear(x, W); to(y, bfloat16)     ->     linear(x, to(W, float32)); to(y, float32)
"""

from typing import Any

import torch
from torch import fx

from sh_compile.ops.recurrence import Scan
from ..ir import graphs
from ..ir.meta import origin, set_origin
from ..ir.nodes import aten


def convert_type(gm: fx.GraphModule, old: torch.dtype, new: torch.dtype) -> fx.GraphModule:
    def converted(x: Any) -> Any:
        is_example = isinstance(x, torch.Tensor) and x.dtype == old
        return x.to(new) if is_example else new if x is old else x

    for node in list(gm.graph.nodes):
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), converted)
        if node.op != "get_attr" and "val" in node.meta:  # later passes read their types here
            node.meta["val"] = fx.node.map_aggregate(node.meta["val"], converted)
        if node.op == "call_module":  # a recurrent layer: convert a copy of its one-token graph
            cell = graphs.attribute(gm, node).cell
            graph = fx.Graph()
            graph.output(graph.graph_copy(cell.graph, {}))
            setattr(gm, node.target, Scan(convert_type(fx.GraphModule(cell, graph), old, new)))
        elif node.op == "get_attr" and node.users and graphs.attribute(gm, node).dtype == old:
            first = min(node.users)
            with gm.graph.inserting_before(first):
                cast = gm.graph.call_function(aten._to_copy.default, (node,), {"dtype": new})
            set_origin(cast, origin(first))
            for user in [user for user in node.users if user is not cast]:
                user.replace_input_with(node, cast)
    gm.recompile()
    return gm
