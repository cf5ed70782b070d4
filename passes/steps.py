"""The interface of a step graph.

    forward(tokens, seen, count, pick, *state) -> (logits, {name: new state})

See ``sh_compile.ops.slots`` for the first three. ``pick`` names the tokens whose logits are wanted.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.cache.layout import StateTensor, dtype_name
from sh_compile.ops import slots

from . import graphs


def begin(gm: fx.GraphModule) -> None:
    """Give a graph that returns logits the outputs of a step."""
    output = gm.graph.output_node()
    output.args = ((output.args[0], {}),)
    gm.meta["carried"] = ()


def results(gm: fx.GraphModule) -> tuple[Node, dict[str, Node]]:
    """The logits, and the new value of each state tensor."""
    returned: Any = gm.graph.output_node().args[0]
    return returned[0], dict(returned[1])


def update(gm: fx.GraphModule, state: Node, value: Node) -> None:
    logits, updates = results(gm)
    gm.graph.output_node().args = ((logits, updates | {str(state.target): value}),)


def carry(gm: fx.GraphModule, kind: str, shape: tuple[int, ...], dtype: torch.dtype) -> Node:
    """Add an input for state that starts at zero and has no slots."""
    tensor = StateTensor(f"c{len(gm.meta['carried'])}_{kind}", shape, dtype_name(dtype))
    gm.meta["carried"] += (tensor,)
    return graphs.add_input(gm, tensor.name)


def real_and_positions(gm: fx.GraphModule) -> tuple[Node, Node]:
    """The nodes of ``real_tokens`` and ``token_positions``, added anew if nothing used them."""
    with graphs.before(gm, next(n for n in gm.graph.nodes if n.op != "placeholder")) as emit:
        tokens, seen, count = (graphs.placeholder(gm, n) for n in ("tokens", "seen", "count"))
        real = emit(slots.real_tokens, tokens, count)
        positions = emit(slots.token_positions, real, seen)
    for new in (real, positions):
        for old in graphs.find(gm, new.target):  # type: ignore[arg-type]
            if old is not new:
                old.replace_all_uses_with(new)
                gm.graph.erase_node(old)
    return real, positions


def whole_sequence(gm: fx.GraphModule, tokens: Tensor, pick: Tensor) -> list[Tensor]:
    """The inputs on which a step graph without a cache takes in all of ``tokens`` [T] at once."""
    inputs = [tokens[None], torch.tensor([0]), torch.tensor([len(tokens)]), pick]
    inputs += [torch.zeros(1, *t.shape, dtype=t.torch_dtype) for t in gm.meta["carried"]]
    return [x.to(gm.meta["device"]) for x in inputs]


def order_inputs(gm: fx.GraphModule, names: list[str]) -> None:
    last = graphs.placeholder(gm, "pick")
    for name in names:
        last.append(node := graphs.placeholder(gm, name))
        last = node
