"""Which sites the native kernel can express."""

from typing import Any

from torch.fx import Node

from sh_compile.layout import Layout, Role
from sh_compile.ops.importance import TRACK_IMPORTANCE
from ..ir import origin
from ..ir.nodes import result_number

PROBABILITIES = 1  # among the results of `budgeted_attention`


def kernel_obstacle(site: Node, layout: Layout) -> str | None:
    """What a ``budgeted_attention`` node has that the kernel lacks, if anything."""
    given = dict[str, Any](site.kwargs)
    group = origin(site).group
    assert group is not None
    obstacles = {
        "float64": layout.stores[group.store].dtype == "float64",
        "a ring": group.ring,
        "an indexer": Role.INDEX_KEYS in group,
        "a score function": given["score"] != "score",
        "sinks": given["normalizer"],
        "the policy's own votes": any(n.target is not TRACK_IMPORTANCE for n in voters(site)),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def voters(site: Node) -> list[Node]:
    """The nodes that read its probabilities."""
    return [n for user in site.users if result_number(user) == PROBABILITIES for n in user.users]
