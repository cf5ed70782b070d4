"""Give an attention site and its votes to a kernel, which never writes out the probabilities.

    output, p, _ = budgeted_attention(...)     ->     output, tally, _ = fused_attention(...)
    tally = track_importance(tally, p, ...)

A *site* is one attention in the graph. Its *votes* are what its queries add to each cached key's
*tally*, by which the eviction policy ranks keys. A site that the kernels cannot express
stays, for the ATen lowering.
"""

import operator
from typing import Any

from torch import fx
from torch.fx import Node

from sh_compile.kernels import FUSED_ATTENTION
from sh_compile.layout import Layout
from sh_compile.ops.attention import BUDGETED_ATTENTION
from sh_compile.ops.formula import parse, tabulate_heads
from ...analysis.kernels import PROBABILITIES, Voting, find_voting, kernel_obstacle
from ...ir import Emitter, before, graphs, origin
from ...ir.nodes import result_number


def fuse_attention(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    for site in graphs.find(gm, BUDGETED_ATTENTION):
        voting = find_voting(site)
        if voting is not None and kernel_obstacle(site, layout) is None:
            _fuse(gm, site, voting)
    return graphs.finish(gm)


def _fuse(gm: fx.GraphModule, site: Node, voting: Voting) -> None:
    """Replace a site and its tracking node by one call of a kernel.

    The kernel's results are numbered as the site's, with the tally in place of the probabilities.
    """
    with before(gm, voting.tracking or site, origin(site).group) as emit:
        fused = _call_kernel(emit, _operands(site, voting))
        for user in list(site.users):
            if result_number(user) != PROBABILITIES:
                user.replace_all_uses_with(emit(operator.getitem, fused, result_number(user)))
        if voting.tracking is not None:
            voting.tracking.replace_all_uses_with(emit(operator.getitem, fused, PROBABILITIES))


def _operands(site: Node, voting: Voting) -> dict[str, Any]:
    """Gather the arguments of the site, of its mask and of its tracking node."""
    given: dict[str, Any] = dict(site.kwargs)
    given.setdefault("outliers", None)
    given.setdefault("basis", None)
    *_, given["window"], given["span"] = given.pop("mask").args
    del given["normalizer"]
    given |= {"tally": None, "weights": None, "fade": None, "below_uniform": voting.below_uniform}
    if voting.tracking is not None:
        given["tally"], _, given["weights"], given["fade"] = voting.tracking.args
    return given


def _call_kernel(emit: Emitter, given: dict[str, Any]) -> Node:
    formula, added = tabulate_heads(parse(given["score"]), first=len(given["tables"]))
    given["score"] = repr(formula)
    given["tables"] = [*given["tables"], *(emit.constant("per_head", table) for table in added)]
    return emit(FUSED_ATTENTION, **given)
