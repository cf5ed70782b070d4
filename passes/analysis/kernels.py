"""Which attention sites the kernels can run. The C++ one and the Triton one take the same.

A *site* is one attention operation in the graph, usually one for each layer. Once it has a cache,
it is a ``budgeted_attention`` node. An eviction policy turns the site's attention probabilities
into *votes*, and a ``track_importance`` node adds those to a *tally* for each cached key. The
kernels do that work too, so they must know the policy's rule.
"""

from typing import Any, NamedTuple

from torch.fx import Node

from sh_compile.kernels import kernels_compute
from sh_compile.layout import Layout, Role
from sh_compile.ops.formula import parse, tabulate_heads
from sh_compile.ops.importance import TRACK_IMPORTANCE, votes_below_uniform
from ..ir import graphs, origin
from ..ir.nodes import result_number

PROBABILITIES = 1  # among the results of `budgeted_attention`
KERNEL_NAMES = {"cpu": "native kernel", "cuda": "Triton kernel"}  # in reports, by type of device


class Voting(NamedTuple):
    """What becomes of a site's probabilities."""

    tracking: Node | None  # the `track_importance` node, unless the site has no tally
    below_uniform: bool = False  # whether they pass through `votes_below_uniform` on the way


def kernel_obstacle(site: Node, layout: Layout) -> str | None:
    """Name what a ``budgeted_attention`` node has that the kernels lack, if anything."""
    group = origin(site).group
    assert group is not None
    obstacles = {
        "float64": layout.stores[group.store].dtype == "float64",
        "an indexer": Role.INDEX_KEYS in group,
        "a score function": site.kwargs["score"] != "score" and not _has_known_formula(site),
        "the policy's own votes": find_voting(site) is None,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def find_voting(site: Node) -> Voting | None:
    """Follow a site's probabilities to their tally.

    Return None if they pass through a policy's own code, which no kernel knows.
    """
    results = [user for user in site.users if result_number(user) == PROBABILITIES]
    if not results:
        return Voting(tracking=None)
    (probabilities,) = results
    (reader,) = probabilities.users
    if reader.target is TRACK_IMPORTANCE:
        return Voting(reader)
    if reader.target is votes_below_uniform:
        (written,) = reader.users
        (tracking,) = written.users
        return Voting(tracking, below_uniform=True)
    return None


def _has_known_formula(site: Node) -> bool:
    """Return whether the kernels can do what a site does to its scores."""
    given = dict[str, Any](site.kwargs)
    tables = [graphs.attribute(graphs.owner(site), node) for node in given["tables"]]
    formula, added = tabulate_heads(parse(given["score"]), first=len(tables))
    return kernels_compute(formula, [*tables, *added])
