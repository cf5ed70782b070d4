"""The inputs and results of a step graph, which runs on a few tokens of each row of a batch.

    forward(tokens [B, T], seen [B], start [B], count [B], pick [P], *state)
        -> (logits [P, vocabulary], {a state tensor's name: its new value})

``sh_compile.layout.signature`` says what each input means. The *state* is the KV cache, and
whatever recurrent layers and shifts keep from one step to the next.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.layout import Layout, OptionalInputs, Role, StateTensor, StepInputs, dtype_name
from sh_compile.ops import slots
from . import graphs
from .meta import facts
from .nodes import source


def begin(gm: fx.GraphModule) -> None:
    """Give a graph from tokens to logits the signature of a step without state."""
    for name in StepInputs._fields[1:]:
        graphs.add_input(gm, name)
    set_results(gm, source(gm.graph.output_node()), {})


def inputs(gm: fx.GraphModule) -> StepInputs[Node]:
    """Return the placeholders of the inputs that come before the state."""
    return StepInputs(*(graphs.placeholder(gm, name) for name in StepInputs._fields))


def results(gm: fx.GraphModule) -> tuple[Node, dict[str, Node]]:
    """Return the node of the logits, and that of each state tensor's new value."""
    returned: Any = gm.graph.output_node().args[0]
    return returned[0], dict(returned[1])


def set_results(gm: fx.GraphModule, logits: Node, updates: dict[str, Node]) -> None:
    gm.graph.output_node().args = ((logits, updates),)


def update(gm: fx.GraphModule, state: Node, value: Node) -> None:
    """Make the step return ``value`` as the new contents of a state tensor."""
    logits, updates = results(gm)
    set_results(gm, logits, updates | {str(state.target): value})


def carry(gm: fx.GraphModule, field: str, shape: tuple[int, ...], dtype: torch.dtype) -> Node:
    """Add an input for state that is no KV cache: it starts at zero, and has a fixed shape.

    ``field`` becomes a part of the tensor's name, and ``shape`` is that of one row.
    """
    owner = f"c{len(facts(gm).recurrent)}"
    tensor = StateTensor(owner, field, Role.RECURRENT, shape, dtype_name(dtype))
    facts(gm).recurrent += (tensor,)
    return graphs.add_input(gm, tensor.name)


def add_state(gm: fx.GraphModule, state: Sequence[StateTensor]) -> None:
    """Make the state tensors the inputs that follow ``StepInputs``, in the given order."""
    last = inputs(gm)[-1]
    present = {n.target: n for n in gm.graph.find_nodes(op="placeholder")}
    for t in reversed(state):
        last.append(present.get(t.name) or graphs.add_input(gm, t.name))


def real_and_positions(gm: fx.GraphModule) -> tuple[Node, Node]:
    """Return two nodes [B, T]: which tokens are no padding, and each token's position.

    They are added if the graph lacks them, and moved to its top so that any node may read them.
    """

    def place(last: Node, target: Callable[..., Tensor], *args: Node) -> Node:
        node = (graphs.find(gm, target) or [gm.graph.call_function(target, args)])[0]
        if last.next is not node:
            last.append(node)
        return node

    given = inputs(gm)
    last = max(gm.graph.find_nodes(op="placeholder"))
    real = place(last, slots.real_tokens, given.tokens, given.count)
    return real, place(real, slots.token_positions, real, given.start)


def first_step(
    tokens: Tensor, pick: Tensor, state: Iterable[StateTensor], slots: int = 0
) -> list[Tensor]:
    """Return the inputs of a step that prefills empty rows with ``tokens`` [B, T].

    Each KV head is given room for ``slots`` keys and values.
    """
    rows, count = tokens.shape
    zeros = tokens.new_zeros
    given = StepInputs(
        tokens, seen=zeros(rows), start=zeros(rows), count=zeros(rows) + count, pick=pick.to(tokens)
    )
    empty = (zeros(rows, *t.narrowed(slots), dtype=getattr(torch, t.dtype)) for t in state)
    return [*given, *empty]


def whole_sequence(gm: fx.GraphModule, tokens: Tensor, pick: Tensor) -> list[Tensor]:
    """Return the inputs on which a step graph without a cache runs all of ``tokens`` [T]."""
    return first_step(tokens[None].to(facts(gm).device), pick, facts(gm).recurrent)


def example_extras(gm: fx.GraphModule, layout: Layout, tokens: Tensor) -> list[Tensor]:
    """Return examples of the inputs that follow the state, or [] if the graph has none.

    Only the *embeddings step* has such inputs. It is the variant of a step that also takes input
    embeddings, position offsets, or an encoder's keys and values.
    """
    # A graph that has been split takes its compiled blocks as one more input.
    inputs = len(gm.graph.find_nodes(op="placeholder")) - bool(facts(gm).blocks)
    if inputs == len(StepInputs._fields) + len(layout.tensors):
        return []
    optional_io = facts(gm).optional_io
    zeros = tokens.new_zeros
    some = tokens.numel() + 1  # an example size that a trace cannot mistake for 1 or for B * T
    stored = getattr(torch, layout.dtype)
    arrays = [
        zeros(len(tokens), heads, some, width, dtype=stored) for heads, width in optional_io.sources
    ]
    source = [zeros(len(tokens), some).float(), *arrays] if arrays else []
    return OptionalInputs(
        zeros(some, optional_io.width).float(), zeros(tokens.numel(), optional_io.axes), source
    ).flat()


def example_step(
    layout: Layout, device: torch.device | str, rows: int, tokens: int, slots: int
) -> list[Tensor]:
    """Return example inputs of a step with a cache, for up to so many tokens and slots."""
    ids = torch.zeros(rows, min(tokens, layout.longest_step), dtype=torch.int64, device=device)
    return first_step(ids, torch.arange(ids.numel()), layout.tensors, slots)
