"""The nodes that all sites of a step share: its inputs, and what is worked out from them once.

A *step* is one run of the graph on some tokens of each row, and a *site* is one attention in it.
A *group* is a site's heads that have the same *budget*, or number of cache slots.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from sh_compile.layout import Group, Layout, Role, StateTensor
from sh_compile.ops import outliers, quantize
from sh_compile.ops.attention import precise
from ..ir import Emitter, Origin, steps
from ..ir.nodes import aten, dtype, sizes


class StepNodes:
    """Finds a step graph's inputs, and adds the nodes that its sites share at its top."""

    def __init__(self, gm: fx.GraphModule, layout: Layout) -> None:
        self.gm = gm
        self.layout = layout
        self.inputs = steps.inputs(gm)
        self.real, self.positions = steps.real_and_positions(gm)
        self._placeholders = {n.target: n for n in gm.graph.find_nodes(op="placeholder")}
        self._body = self.positions.next
        self._made: dict[object, Node] = {}

    def state(self, tensor: StateTensor) -> Node:
        return self._placeholders[tensor.name]

    def once(self, target: Callable[..., Any], *args: Any, key: object = None) -> Node:
        """Add a call that many sites need at the top of the graph. Equal keys give one node."""
        return self._at_top((target, key or args), lambda emit: emit(target, *args))

    def constant(self, name: str, values: Sequence[int]) -> Node:
        return self._at_top((name, *values), lambda emit: emit.constant(name, torch.tensor(values)))

    def per_budget(
        self, emit: Emitter, target: Callable[..., Any], *args: Any, key: object = None
    ) -> Node:
        """Add a call once at the top if all heads have one budget, or else where ``emit`` stands.

        At the top, the calls for many different budgets would each have to be compiled.
        """
        return emit(target, *args) if self.layout.budgets[1:] else self.once(target, *args, key=key)

    def select_heads(self, emit: Emitter, x: Node, heads: Sequence[int]) -> Node:
        """Select heads by a tensor of their numbers, so that groups of one size share code."""
        return emit(aten.index_select.default, x, 1, self.constant("heads", heads))

    def rotate(self, emit: Emitter, x: Node, like: Node) -> Node:
        """Rotate ``x``, typed as ``like``, into or out of the basis of a quantized cache."""
        if self.layout.kv_bits is None:
            return x
        width = sizes(like)[2].fixed
        kind = precise(dtype(like))
        matrix = self._at_top(
            (width, kind), lambda e: e.constant("rotation", quantize.rotation(width).to(kind))
        )
        return emit(quantize.rotate, x, matrix)

    def basis(self, group: Group) -> Node:
        """Return the constant with the directions of a group's outlier channels."""
        store = self.layout.stores[group.store]
        kind = group[Role.KEY_OUTLIERS].dtype
        basis = outliers.basis_of(store.outliers_of(group.heads), store.key_width)
        return self._at_top(group, lambda e: e.constant("basis", basis.to(getattr(torch, kind))))

    def _at_top(self, key: object, make: Callable[[Emitter], Node]) -> Node:
        if key not in self._made:
            with self.gm.graph.inserting_before(self._body):
                self._made[key] = make(Emitter(self.gm, Origin()))
        return self._made[key]
