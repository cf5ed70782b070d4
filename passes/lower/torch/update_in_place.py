"""Update the state where it lies, and return only the logits, and any features for recall.

    new = write_slots(keys, ...); attend(new)     ->     write_slots_(keys, ...); attend(keys)
    new = tally_votes(tally, ...)                        tally.copy_(tally_votes(tally, ...))

From here on the order of the nodes matters, and no dead code may be removed.
"""

from torch import fx

from sh_compile.layout import FEATURES
from sh_compile.ops import slots
from ...ir import before, graphs, origin, steps
from ...ir.nodes import aten


def update_in_place(gm: fx.GraphModule) -> fx.GraphModule:
    logits, updates = steps.results(gm)
    features = updates.pop(FEATURES, None)
    gm.graph.output_node().args = (logits if features is None else (logits, features),)
    for name, new in updates.items():
        state = graphs.placeholder(gm, name)
        with before(gm, new.next, origin(new).group) as emit:
            if new.target is slots.write_slots:
                emit(slots.write_slots_, *new.args)
                new.replace_all_uses_with(state)
                gm.graph.erase_node(new)
            else:
                emit(aten.copy_.default, state, new)
    gm.recompile()
    return gm
