"""Replace the two registered nodes by their bodies in ATen, which both back ends then trace.

budgeted_attention(...)     ->     attend(...)
track_importance(...)              tally_votes(...)
"""

from __future__ import annotations

from torch import fx

from sh_compile.ops.attention import BUDGETED_ATTENTION, attend
from sh_compile.ops.importance import TRACK_IMPORTANCE, tally_votes

from . import graphs


def lower_nodes(gm: fx.GraphModule) -> fx.GraphModule:
    for registered, body in ((BUDGETED_ATTENTION, attend), (TRACK_IMPORTANCE, tally_votes)):
        graphs.retarget(gm, registered, body)
    return graphs.finish(gm)
