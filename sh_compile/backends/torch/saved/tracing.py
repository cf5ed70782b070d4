"""Tracing blocks and evictions down to ATen, so that they need no code of ours or of a policy.

A *block* is a part of the model's graph that layers share, and an *eviction* frees cache slots in a
*group* of heads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from ....frontend.patches import tracing
from ....layout import Group, Layout
from ....passes import Shape, example_extras, facts, first_step


class _Dense(nn.Module):
    """Makes a function's results contiguous, because native code checks no strides."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.contiguous() for x in self.function(*inputs))


def export(
    function: Callable[..., Any], inputs: Sequence[Tensor], shapes: Sequence[Shape] | None = None
) -> ExportedProgram:
    """Trace a function with ``torch.export``.

    The program holds for other sizes where ``shapes`` has None, unless the example's size is 1.
    """
    varying = tuple(
        {d: Dim.DYNAMIC for d, size in enumerate(shape) if size is None and x.shape[d] > 1}
        for x, shape in zip(inputs, shapes or [()] * len(inputs), strict=True)
    )
    with tracing():
        return torch.export.export(_Dense(function), (*inputs,), dynamic_shapes=(varying,))


def aten_graph(program: ExportedProgram) -> fx.GraphModule:
    """Return the program's graph without its runtime assertions."""
    gm = program.module(check_guards=False)
    checks = (n for n in gm.graph.nodes if str(n.target).startswith(("aten._assert", "aten.sym_c")))
    for node in list(checks):
        gm.graph.erase_node(node)
    gm.graph.eliminate_dead_code()
    return gm


def block_inputs(
    split: fx.GraphModule, layout: Layout, rows: int, tokens: int
) -> list[list[Tensor]]:
    """Return example inputs for each block, from a step of this size on a thousand cache slots."""
    examples: dict[int, list[Tensor]] = {}

    def watch(number: int, block: fx.GraphModule) -> Callable[..., Any]:
        def run(*inputs: Tensor) -> Any:
            # Fresh tensors, since two inputs that are one tensor in this call may differ in others.
            if number not in examples:
                examples[number] = [x.new_empty(x.shape) for x in inputs]
            return block(*inputs)

        return run

    shape = (rows, min(tokens, layout.longest_step))
    device = facts(split).device
    ids = torch.zeros(shape, dtype=torch.int64, device=device)
    blocks = [watch(number, block.graph) for number, block in enumerate(facts(split).blocks)]
    given = first_step(ids, torch.arange(rows), layout.tensors, 1000)
    split(blocks, *given, *example_extras(split, layout, ids))
    return [examples[number] for number in range(len(blocks))]


def eviction_inputs(group: Group, device: torch.device) -> list[Tensor]:
    """Return example inputs for the eviction of one row of a group."""
    # The next token's position, and the number of reserved slots.
    numbers = (torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2))
    state = (
        torch.zeros(t.shape, dtype=getattr(torch, t.dtype), device=device) for t in group.tensors
    )
    return [*numbers, *state]
