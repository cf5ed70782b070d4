"""Give a site and its votes to the native kernel, which never writes out the probabilities.

    output, p, _ = budgeted_attention(...)     ->     output, tally = native_attention(..., tally)
    tally = track_importance(tally, p, ...)

A site that the kernel cannot express stays, for the ATen lowering.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from sh_compile.kernels import NATIVE_ATTENTION
from sh_compile.layout import Layout
from sh_compile.ops.attention import BUDGETED_ATTENTION
from ...analysis.kernels import PROBABILITIES, kernel_obstacle, voters
from ...ir import before, graphs, origin
from ...ir.nodes import result_number


def fuse_attention(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    for site in graphs.find(gm, BUDGETED_ATTENTION):
        if kernel_obstacle(site, layout) is None:
            _fuse(gm, site, *voters(site))
    return graphs.finish(gm)


def _fuse(gm: fx.GraphModule, site: Node, tracking: Node | None = None) -> None:
    given = dict[str, Any](site.kwargs)
    tally, _, weights, fade = tracking.args if tracking else [None] * 4
    *_, window, span = given["mask"].args
    runs = (given[name] or [None] for name in ("keys", "values", "key_scales", "value_scales"))
    with before(gm, tracking or site, origin(site).group) as emit:
        fused = emit(
            NATIVE_ATTENTION,
            emit.cast(given["query"], torch.float32),
            given["query_positions"],
            *(run for (run,) in runs),
            *map(given.get, ("residuals", "outliers", "basis")),
            given["key_positions"],
            given["bias"],
            tally,
            weights,
            fade,
            given["scale"],
            given["bits"] or 0,
            window or 0,
            span or 0,
        )
        for user in list(site.users):
            if result_number(user) != PROBABILITIES:
                user.replace_all_uses_with(emit(operator.getitem, fused, 0))
        if tracking is not None:
            tracking.replace_all_uses_with(emit(operator.getitem, fused, 1))
