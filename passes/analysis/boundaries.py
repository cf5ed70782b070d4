"""Where a step graph can take input embeddings and positions, and give hidden states.

A *step graph* runs on a few new tokens of each row of a batch. The frontend names the model's token
embedding, its rotary embedding and its body. A *cut* is the node at the edge of such a module,
where the pass ``add_optional_io`` can put an input or an output. Not every model's graph has all
three.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.layout import OptionalIO
from sh_compile.ops import slots
from ..ir import facts, graphs, origin, steps
from ..ir.nodes import TOKENS, UNIT, dtype, is_size, is_tensor, sizes


class Cuts(NamedTuple):
    """The nodes at the module boundaries, or None where the graph cannot be cut."""

    embedded: Node | None  # [1, tokens, width], through which alone the ids reach the logits
    positions: Node | None  # [axes, 1, tokens], as the rotary embedding gets them
    hidden: Node | None  # [..., width], for the picked tokens

    @property
    def optional_io(self) -> OptionalIO:
        """The sizes of the inputs and outputs at these cuts, with 0 for a missing cut."""
        return OptionalIO(
            width=sizes(self.embedded)[-1].fixed if self.embedded else 0,
            axes=sizes(self.positions)[0].fixed if self.positions else 0,
            hidden=sizes(self.hidden)[-1].fixed if self.hidden else 0,
        )


def find_cuts(gm: fx.GraphModule) -> Cuts:
    """Return the cuts of a step graph."""
    boundaries = facts(gm).boundaries
    # Nodes compare by their order in the graph, so the greatest is the module's result.
    embedded = max(_within(gm, boundaries.embedding), default=None)
    if embedded and not (sizes(embedded)[:-1] == [UNIT, TOKENS] and _is_only_way(gm, embedded)):
        embedded = None
    rotary = _within(gm, boundaries.rotary)
    read = {x for node in rotary for x in node.all_input_nodes if x not in rotary and is_tensor(x)}
    by_axis = [x for x in read if dtype(x) == torch.int64 and sizes(x)[1:] == [UNIT, TOKENS]]
    hidden = max(_within(gm, boundaries.body), default=None)
    return Cuts(embedded, by_axis[0] if len(by_axis) == 1 else None, hidden)


def _within(gm: fx.GraphModule, paths: Sequence[str]) -> set[Node]:
    """Return the nodes that the modules at these paths made, or their submodules."""
    prefixes = tuple(f"{path}." for path in paths)
    calls = (n for n in gm.graph.nodes if n.op == "call_function" and is_tensor(n))
    return {n for n in calls if f"{origin(n).module}.".startswith(prefixes)}


def _is_only_way(gm: fx.GraphModule, embedded: Node) -> bool:
    """Return whether the token ids reach the logits only through ``embedded``.

    Otherwise, as with an embedding for each layer, a given embedding could not stand in for an id.
    """

    def onward(node: Node) -> list[Node]:
        reads_values = (
            n for n in node.users if not is_size(n) and n.target is not slots.real_tokens
        )
        return [] if node is embedded else list(reads_values)

    return gm.graph.output_node() not in graphs.reachable([steps.inputs(gm).tokens], onward)
