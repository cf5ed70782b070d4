"""Questions about a graph that the pass ``split_blocks`` has split into blocks.

A *block* is a subgraph, such as a decoder layer, that is compiled once and called for each layer
that has it. The split graph calls it as ``operator.call(blocks[number], *inputs)``, with that
layer's weights among the inputs. A *projection* is a matmul of each token's vector with a weight.
"""

import operator
from collections import Counter
from collections.abc import Container, Iterator

from torch import Tensor, fx
from torch.fx import Node

from sh_compile.kernels import FUSED_ATTENTION
from sh_compile.layout import Layout, StepInputs
from ..ir import facts, graphs
from ..ir.meta import Block
from ..ir.nodes import op, source
from .projections import Projection, find_projections

# A model is deep if some block is called this often. A block that such a model calls only once
# takes too small a share of a step to repay the time of compiling it.
DEEP = 8


def stored_projections(block: Block) -> Iterator[tuple[Projection, int]]:
    """Yield a block's matmuls with a weight, each with the number of the weight's input."""
    inputs = block.graph.graph.find_nodes(op="placeholder")
    numbers = {inputs[number]: number for number in block.stored}
    for p in find_projections(block.graph):
        weight = source(p.weight) if p.transposed else p.weight
        if op(p.node) == "linear" and weight in numbers:
            yield p, numbers[weight]


def projection_weights(split: fx.GraphModule) -> list[Tensor]:
    """Return the blocks' weight matrices as [outputs, inputs], in the order of their use."""
    found = [list(stored_projections(block)) for block in facts(split).blocks]
    weights = []
    for call in graphs.find(split, operator.call):
        for p, number in found[_number(call)]:
            weight = graphs.attribute(split, source(call, 1 + number)).detach()
            weights.append(weight.T if p.transposed else weight)
    return weights


def worth_compiling(split: fx.GraphModule) -> list[int]:
    """Return the blocks' numbers, without those that a deep model runs only once."""
    calls = Counter(map(_number, graphs.find(split, operator.call)))
    is_deep = max(calls.values()) >= DEEP
    return [number for number, count in calls.items() if count > 1 or not is_deep]


def fuses_every_site(split: fx.GraphModule, layout: Layout) -> bool:
    """Return whether the kernel computes all attention, so that ATen's lowering does none."""
    in_block = [len(graphs.find(block.graph, FUSED_ATTENTION)) for block in facts(split).blocks]
    fused = sum(in_block[_number(call)] for call in graphs.find(split, operator.call))
    return fused == sum(len(layout.groups_of(store)) for store in layout.sites)


def unsure_inputs(split: fx.GraphModule, layout: Layout, dense: Container[int]) -> list[set[int]]:
    """Return, for each block, the numbers of the inputs that may not be contiguous in some call.

    Weights and the cache's tensors are, and so are the results of the blocks that ``dense`` names.
    """
    first = 1 + len(StepInputs._fields)  # after the list of blocks
    state = split.graph.find_nodes(op="placeholder")[first : first + len(layout.tensors)]
    calls = graphs.find(split, operator.call)
    weights = split.graph.find_nodes(op="get_attr")
    sure = {*state, *(node for node in weights if graphs.attribute(split, node).is_contiguous())}
    sure.update(result for call in calls if _number(call) in dense for result in call.users)
    unsure = [set[int]() for _ in facts(split).blocks]
    for call in calls:
        unsure[_number(call)].update(i for i, x in enumerate(call.args[1:]) if x not in sure)
    return unsure


def _number(call: Node) -> int:
    """Return which block a call runs."""
    number = source(call).args[1]
    assert isinstance(number, int)
    return number
