"""Update the state where it lies, and return the logits alone.

    new = write_slots(keys, ...); attend(new)     ->     write_slots_(keys, ...); attend(keys)
    new = tally_votes(tally, ...)                        tally.copy_(tally_votes(tally, ...))

From here on the order of the nodes matters, and no dead code may be removed.
"""

from __future__ import annotations

from torch import fx

from sh_compile.ops import slots

from . import graphs, steps
from .graphs import aten


def update_in_place(gm: fx.GraphModule) -> fx.GraphModule:
    logits, updates = steps.results(gm)
    gm.graph.output_node().args = (logits,)
    for name, new in updates.items():
        state = graphs.placeholder(gm, name)
        with graphs.before(gm, new.next, group=new.meta.get("group")) as emit:
            if new.target is slots.write_slots:
                emit(slots.write_slots_, *new.args)
                new.replace_all_uses_with(state)
                gm.graph.erase_node(new)
            else:
                emit(aten.copy_.default, state, new)
    gm.recompile()
    return gm
