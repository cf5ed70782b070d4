"""All that capture and the passes tell each other, beside the graph itself.

The one other entry of ``meta`` is torch's own ``"val"``, a fake tensor like the node's result.
"""

from dataclasses import dataclass

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx import Node

from sh_compile.layout import Group, OptionalIO, StateTensor
from sh_compile.report import Limit

LONGEST = 2**31  # stands for any length

Shape = tuple[int | None, ...]  # None where the size differs from step to step


@dataclass(frozen=True)
class Sharding:
    """What one rank of a sharded model computes."""

    kv_heads: tuple[tuple[int, ...] | None, ...]  # this rank's of each site; None if it has all
    split_modules: frozenset[str]


@dataclass(frozen=True)
class Block:
    """A part of a step that is compiled once, and called for each layer that has it."""

    graph: fx.GraphModule
    shapes: tuple[Shape, ...]  # of its inputs
    stored: tuple[int, ...]  # the inputs that are weights of the model


@dataclass(frozen=True)
class ModuleBoundaries:
    """The modules at whose edges a graph can take embeddings or give hidden states."""

    embedding: tuple[str, ...] = ()  # all paths of the one module
    rotary: tuple[str, ...] = ()
    body: tuple[str, ...] = ()  # which has all the layers, and not the head


@dataclass
class Facts:
    """What is known of a whole graph. The values are immutable, so copies may share them."""

    # From capture:
    model: str  # its name, for messages
    device: torch.device
    fake_mode: FakeTensorMode | None  # works out shapes, until nodes have sizes that it lacks
    limit: Limit | None = None  # the passes that find a table's end lower it
    unproved_lengths: tuple[int, ...] = ()  # short ones, for which the trace may not hold
    branch: Limit | None = None  # where the model's code takes another path
    # From graphs.compute:
    evaluated: frozenset[int] = frozenset()  # the addresses of the weights that a pass has read
    # From bound_positions:
    vocab_size: int = 0
    # From shard_blocks:
    sharding: Sharding | None = None
    # From the passes that make a step:
    recurrent: tuple[StateTensor, ...] = ()
    # From the compiler, once it has tried them:
    boundaries: ModuleBoundaries = ModuleBoundaries()
    optional_io: OptionalIO = OptionalIO()  # noqa: RUF009
    # From split_blocks:
    blocks: tuple[Block, ...] = ()

    @property
    def longest(self) -> int:
        return LONGEST if self.limit is None else self.limit.tokens

    def limit_length(self, tokens: int, reason: str) -> None:
        """Note that the graph is the model only for sequences up to this length."""
        if self.limit is None or tokens <= self.limit.tokens:
            self.limit = Limit(tokens, reason)


@dataclass(frozen=True)
class Origin:
    """Where a node comes from, in the user's model or in the cache."""

    module: str = ""  # the innermost one of the user's model
    group: Group | None = None  # if it works on one group of heads
    joins_groups: bool = False  # if it puts the results of several groups together
    line: str = ""  # FILE:NUMBER in the model's own code


def facts(gm: fx.GraphModule) -> Facts:
    return gm.meta[Facts.__name__]


def set_facts(gm: fx.GraphModule, found: Facts) -> None:
    gm.meta[Facts.__name__] = found


def origin(node: Node) -> Origin:
    return node.meta.get(Origin.__name__, Origin())


def set_origin(node: Node, found: Origin) -> None:
    node.meta[Origin.__name__] = found
