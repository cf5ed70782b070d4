"""Adding nodes to a graph.

    with before(gm, node) as emit:
        doubled = emit(aten.mul.Tensor, x, 2)

Shapes are lists of ``Size``, which may grow with T, the number of tokens. The *time dimension* of a
tensor is the one that does.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from sh_compile.layout import Group
from .graphs import find
from .meta import Origin, facts, origin, set_origin
from .nodes import TOKENS, Size, aten, dtype, is_tensor, sizes, time_dims


class Emitter:
    """Adds nodes to a graph, and works out their shapes if those of their arguments are known."""

    def __init__(self, gm: fx.GraphModule, origin: Origin) -> None:
        """Each new node is marked as coming from ``origin``, for reports and refusals."""
        self.gm = gm
        self.origin = origin
        self.fake_mode = facts(gm).fake_mode

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add a call of ``target``, and run it on fake tensors to find the result's shape."""
        node = self.gm.graph.call_function(target, args, kwargs)
        set_origin(node, self.origin)
        if all("val" in n.meta for n in node.all_input_nodes) and self.fake_mode:
            # Without the Python dispatcher, some kernels would fix the number of tokens.
            with self.fake_mode, torch.no_grad(), enable_python_dispatcher():
                args, kwargs = fx.map_arg((args, kwargs), lambda n: n.meta["val"])
                node.meta["val"] = target(*args, **kwargs)
        return node

    def shaped(self, val: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add a call without running it. The fake tensor ``val`` has the result's shape."""
        node = self.gm.graph.call_function(target, args, kwargs)
        set_origin(node, self.origin)
        node.meta["val"] = val
        return node

    def constant(self, name: str, value: Tensor) -> Node:
        """Add a tensor to the graph's module, and return the node that reads it."""
        numbered = (f"{name}_{number}" for number in itertools.count())
        name = next(candidate for candidate in numbered if not hasattr(self.gm, candidate))
        self.gm.register_buffer(name, value.to(facts(self.gm).device))
        node = self.gm.graph.get_attr(name)
        value = getattr(self.gm, name)
        mode = self.fake_mode
        node.meta["val"] = mode.from_tensor(value, static_shapes=True) if mode else value.to("meta")
        return node

    def size(self, size: Size) -> Node | int:
        """Return a size as an argument: a number, or a node that computes it from the length."""
        if not size.per_token:
            return size.fixed
        # `normalize` has put the node that reads T first in the graph.
        node = find(self.gm, aten.sym_size.int)[0]
        node = node if size.per_token == 1 else self(operator.mul, node, size.per_token)
        return self(operator.add, node, size.fixed) if size.fixed else node

    def places(self, count: Size = TOKENS) -> Node:
        """Add ``arange(count)``, which by default gives the tokens' positions."""
        return self(aten.arange.default, self.size(count), device=facts(self.gm).device)

    def reshape(self, node: Node, shape: Iterable[Size | int]) -> Node:
        """Add a reshape, unless the node has this shape already."""
        wanted = [Size(0, s) if isinstance(s, int) else s for s in shape]
        if wanted == sizes(node):
            return node
        return self(aten.reshape.default, node, [self.size(s) for s in wanted])

    def cast(self, node: Node, kind: torch.dtype) -> Node:
        """Add a cast, unless the node has this dtype already."""
        is_already = is_tensor(node) and dtype(node) == kind
        return node if is_already else self(aten._to_copy.default, node, dtype=kind)

    def permute(self, node: Node, order: list[int]) -> Node:
        """Add a permute, unless the order changes nothing."""
        return node if order == sorted(order) else self(aten.permute.default, node, order)

    def time_first(self, node: Node, shape: Sequence[int]) -> Node:
        """Reshape a tensor with a vector for each token to [tokens, *shape]."""
        (time,) = time_dims(node)
        rank = len(sizes(node))
        if math.prod(size.fixed for size in sizes(node)[:time]) > 1:
            node = self.permute(node, [time, *(d for d in range(rank) if d != time)])
        return self.reshape(node, [TOKENS, *shape])

    def select(self, node: Node, dim: int, index: list[int]) -> Node:
        """Add an ``index_select``, or a slice where one will do."""
        if index != list(range(index[0], index[0] + len(index))):
            chosen = self.constant("index", torch.tensor(index))
            return self(aten.index_select.default, node, dim, chosen)
        if is_tensor(node) and sizes(node)[dim] == Size(0, len(index)):
            return node
        return self(aten.slice.Tensor, node, dim, index[0], index[-1] + 1)


@contextmanager
def before(gm: fx.GraphModule, node: Node, group: Group | None = None) -> Iterator[Emitter]:
    """Yield an emitter that adds nodes before ``node``, with that node's module and line.

    ``group`` marks the new nodes as working on one group of the cache's heads.
    """
    with gm.graph.inserting_before(node):
        yield Emitter(gm, Origin(origin(node).module, group, line=origin(node).line))
