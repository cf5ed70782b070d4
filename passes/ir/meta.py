"""All that capture and the passes tell each other, beside the graph itself.

``Facts`` are kept in a graph module's ``meta``, and an ``Origin`` in each node's. The only other
entry that passes use is torch's own ``"val"``, a fake tensor like the node's result.

A *site* is one attention operation in the graph, usually one for each layer. A *step graph* runs on
a few new tokens of each row of a batch.
"""

from dataclasses import dataclass

import torch
from torch import fx
from torch._subclasses import FakeTensorMode
from torch.fx import Node

from sh_compile.layout import Group, OptionalIO, StateTensor
from sh_compile.report import Limit

# A number of tokens that stands for "no limit".
LONGEST = 2**31

Shape = tuple[int | None, ...]  # None where the size differs from step to step


@dataclass(frozen=True)
class Sharding:
    """What one rank of a sharded model computes."""

    # For each site, the numbers of this rank's KV heads, or None if the rank has all of them.
    kv_heads: tuple[tuple[int, ...] | None, ...]
    split_modules: frozenset[str]  # the paths of the modules whose weights are cut
    rank: int
    group: str  # the name of the process group


@dataclass(frozen=True)
class Block:
    """A part of a step that is compiled once, and called for each layer that has it."""

    graph: fx.GraphModule
    shapes: tuple[Shape, ...]  # of its inputs
    stored: tuple[int, ...]  # the numbers of the inputs that are weights of the model


@dataclass(frozen=True)
class ModuleBoundaries:
    """The modules at whose edges a graph can take embeddings or give hidden states."""

    # Each field has all the paths under which one module is registered.
    embedding: tuple[str, ...] = ()  # the token embedding
    rotary: tuple[str, ...] = ()  # the module that turns positions into RoPE's angles
    body: tuple[str, ...] = ()  # the module that has all the layers, but not the LM head


@dataclass
class Facts:
    """What is known of a whole graph. The values are immutable, so copies may share them."""

    # From capture:
    model: str  # the model's name, for messages
    device: torch.device
    # Works out the shapes of new nodes. A pass that adds a symbolic size of its own clears it.
    fake_mode: FakeTensorMode | None
    limit: Limit | None = None  # the longest sequence; a pass that finds a table's end lowers it
    # Lengths below the example's that export's guards exclude. The verifier runs each of them.
    unproved_lengths: tuple[int, ...] = ()
    branch: Limit | None = None  # the length past which the model's code takes another path
    # From graphs.compute:
    evaluated: frozenset[int] = frozenset()  # the addresses of the weights that a pass has read
    # From bound_positions:
    vocab_size: int = 0
    # From shard_blocks:
    sharding: Sharding | None = None
    # From the passes that make a step:
    recurrent: tuple[StateTensor, ...] = ()  # state beside the KV cache, such as Mamba's
    # From the compiler, once it has compared the embeddings step with the model:
    boundaries: ModuleBoundaries = ModuleBoundaries()
    optional_io: OptionalIO = OptionalIO()  # noqa: RUF009
    # From split_blocks:
    blocks: tuple[Block, ...] = ()

    @property
    def longest(self) -> int:
        """The most tokens for which the graph is the model, or ``LONGEST``."""
        return LONGEST if self.limit is None else self.limit.tokens

    def limit_length(self, tokens: int, reason: str) -> None:
        """Note that the graph is the model only for sequences up to this length."""
        if self.limit is None or tokens <= self.limit.tokens:
            self.limit = Limit(tokens, reason)


@dataclass(frozen=True)
class Origin:
    """Where a node comes from, in the user's model or in the cache."""

    module: str = ""  # the path of the innermost module of the user's model
    group: Group | None = None  # set if the node works on one group of heads with equal budgets
    joins_groups: bool = False  # whether the node puts the results of several groups together
    line: str = ""  # FILE:NUMBER in the model's own code


def facts(gm: fx.GraphModule) -> Facts:
    """Return what is known of a graph. Passes change the result in place."""
    return gm.meta[Facts.__name__]


def set_facts(gm: fx.GraphModule, found: Facts) -> None:
    gm.meta[Facts.__name__] = found


def origin(node: Node) -> Origin:
    """Return where a node comes from."""
    return node.meta.get(Origin.__name__, Origin())


def set_origin(node: Node, found: Origin) -> None:
    node.meta[Origin.__name__] = found
