"""Where a step graph can take input embeddings and positions, and give hidden states.

The frontend names the modules. Whether the graph can be cut at their edges is seen here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.layout import OptionalIO
from sh_compile.ops import slots
from ..ir import facts, graphs, origin, steps
from ..ir.nodes import TOKENS, Size, dtype, is_size, is_tensor, sizes


class Cuts(NamedTuple):
    """The nodes at the module boundaries, or None where the graph cannot be cut."""

    embedded: Node | None  # [1, tokens, width], through which alone the ids reach the logits
    positions: Node | None  # [axes, 1, tokens], as the rotary embedding gets them
    hidden: Node | None  # [..., width], for the picked tokens

    @property
    def optional_io(self) -> OptionalIO:
        dims = zip(self, (-1, 0, -1), strict=True)
        width, axes, hidden = (sizes(node)[dim].fixed if node else 0 for node, dim in dims)
        return OptionalIO(width, axes, hidden)


def find_cuts(gm: fx.GraphModule) -> Cuts:
    boundaries = facts(gm).boundaries
    embedded = max(_within(gm, boundaries.embedding), default=None)
    if embedded and not (
        sizes(embedded)[:-1] == [Size(0, 1), TOKENS] and _is_only_way(gm, embedded)
    ):
        embedded = None
    rotary = _within(gm, boundaries.rotary)
    read = {x for node in rotary for x in node.all_input_nodes if x not in rotary and is_tensor(x)}
    in_parts = [x for x in read if dtype(x) == torch.int64 and sizes(x)[1:] == [Size(0, 1), TOKENS]]
    hidden = max(_within(gm, boundaries.body), default=None)
    return Cuts(embedded, in_parts[0] if len(in_parts) == 1 else None, hidden)


def _within(gm: fx.GraphModule, paths: Sequence[str]) -> set[Node]:
    prefixes = tuple(f"{path}." for path in paths)
    calls = (n for n in gm.graph.nodes if n.op == "call_function" and is_tensor(n))
    return {n for n in calls if f"{origin(n).module}.".startswith(prefixes)}


def _is_only_way(gm: fx.GraphModule, embedded: Node) -> bool:
    def onward(node: Node) -> list[Node]:
        reads_values = (
            n for n in node.users if not is_size(n) and n.target is not slots.real_tokens
        )
        return [] if node is embedded else list(reads_values)

    return gm.graph.output_node() not in graphs.reachable([steps.inputs(gm).tokens], onward)
