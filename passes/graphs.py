"""What every pass needs to read and edit a captured graph.

A graph is captured for one sequence, so it has one symbolic size, the number of tokens. A *time
dimension* is one whose size grows with it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from sh_compile.capture import EXAMPLE_LENGTH
from sh_compile.errors import UnsupportedModelError
from sh_compile.report import Limit

aten = torch.ops.aten
Vertex = TypeVar("Vertex")


class Size(NamedTuple):
    """``per_token * tokens + fixed``."""

    per_token: int
    fixed: int


TOKENS = Size(1, 0)


def op(node: object) -> str:
    """The name of a node's operation, without namespace or overload."""
    if not isinstance(node, Node):
        return ""
    if node.op != "call_function":
        return node.op
    function: Any = getattr(node.target, "overloadpacket", node.target)
    return function.__name__


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by name, with the defaults filled in."""
    schema = node.target._schema  # type: ignore[union-attr]
    named = {a.name: a.default_value for a in schema.arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def source(node: Node, position: int = 0) -> Node:
    """An argument that is known to be a node."""
    argument = node.args[position]
    assert isinstance(argument, Node)
    return argument


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), Tensor)


def is_size(node: object) -> bool:
    return isinstance(node, Node) and isinstance(node.meta.get("val"), torch.SymInt | int)


def is_pointwise(node: Node) -> bool:
    untagged = ("_to_copy", "masked_fill", "where", "floor_divide", "multiply", "polar", "min",
                "max", "__and__", "__or__", "gelu", "rsub", "hardswish", "complex")  # fmt: skip
    if op(node) in ("min", "max"):  # these also name reductions
        return len(node.args) == 2 and is_tensor(node.args[1])
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or op(node) in untagged


def dtype(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def measure(size: int | torch.SymInt) -> Size:
    return Size(0, size) if isinstance(size, int) else _measure(size.node.expr)


@functools.lru_cache(maxsize=1024)
def _measure(expr: sympy.Expr) -> Size:
    here, further = (
        int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(length))))
        for length in (EXAMPLE_LENGTH, EXAMPLE_LENGTH + 1)
    )
    return Size(further - here, here - (further - here) * EXAMPLE_LENGTH)


def sizes(node: Node) -> list[Size]:
    return [measure(size) for size in node.meta["val"].shape]


def time_dims(node: Node) -> list[int]:
    if not is_tensor(node):
        return []
    return [dim for dim, size in enumerate(sizes(node)) if size.per_token]


def placeholder(gm: fx.GraphModule, name: str) -> Node:
    return next(n for n in gm.graph.find_nodes(op="placeholder") if n.target == name)


def find(gm: fx.GraphModule, target: Callable[..., Any]) -> list[Node]:
    return list(gm.graph.find_nodes(op="call_function", target=target))


def retarget(gm: fx.GraphModule, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Call ``new`` wherever the graph calls ``old``, with the same arguments."""
    for node in find(gm, old):
        with gm.graph.inserting_before(node):
            replacement = gm.graph.call_function(new, node.args, node.kwargs)
        node.replace_all_uses_with(replacement, propagate_meta=True)
        gm.graph.erase_node(node)


def descendants(gm: fx.GraphModule, roots: Iterable[Node], *, sizes: bool = False) -> set[Node]:
    """The roots and whatever is computed from their values, or with ``sizes`` their shapes too."""
    found = set(roots)
    for node in gm.graph.nodes:
        if (sizes or not is_size(node)) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def reachable(
    roots: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """The roots, their neighbours, and so on."""
    found, todo = set(), list(roots)
    while todo:
        if (vertex := todo.pop()) not in found:
            found.add(vertex)
            todo += neighbours(vertex)
    return found


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes and all that they are computed from, in graph order."""
    return sorted(reachable(nodes, lambda node: node.all_input_nodes))


def owner(node: Node) -> fx.GraphModule:
    gm = node.graph.owning_module
    assert gm is not None
    return gm


def result_number(getitem: Node) -> int:
    """Which of another node's results this one takes."""
    number = getitem.args[1]
    assert isinstance(number, int)
    return number


def attribute(gm: fx.GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(gm)


@torch.no_grad()
def compute(gm: fx.GraphModule, node: Node, tokens: Tensor | None = None) -> Any:
    """Run just the part of the graph that a node needs."""
    values: dict[Node, Any] = {}
    for n in ancestors([node]):
        if n.op == "call_function":
            args, kwargs = fx.map_arg((n.args, n.kwargs), values.__getitem__)
            values[n] = n.target(*args, **kwargs)  # type: ignore[operator]
        else:
            values[n] = attribute(gm, n) if n.op == "get_attr" else tokens
    return values[node]


def module_path(node: Node) -> str:
    """The innermost module of the user's model that made a node."""
    return node.meta.get("module") or owner(node).meta["model"]


def refusal(node: Node, reason: str) -> UnsupportedModelError:
    name = str(node.target) if str(node.target).startswith("aten.") else op(node)
    return UnsupportedModelError(module_path(node), name, reason)


def limit_length(gm: fx.GraphModule, tokens: int, reason: str) -> None:
    """Record that the graph is the model only for sequences up to this length."""
    if gm.meta["limit"] is None or tokens <= gm.meta["limit"].tokens:
        gm.meta["limit"] = Limit(tokens, reason)


def add_input(gm: fx.GraphModule, name: str) -> Node:
    with gm.graph.inserting_before(next(n for n in gm.graph.nodes if n.op != "placeholder")):
        return gm.graph.placeholder(name)


def finish(gm: fx.GraphModule) -> fx.GraphModule:
    gm.graph.eliminate_dead_code(is_impure_node=lambda n: n.op in ("placeholder", "output"))
    gm.graph.lint()
    gm.recompile()
    return gm


def clone(gm: fx.GraphModule) -> fx.GraphModule:
    """A graph that can be rewritten without changing this one. The weights are shared."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    copy = fx.GraphModule(gm, graph)
    copy.meta = dict(gm.meta)
    return copy


class Emitter:
    """Adds nodes, and works out their shapes if those of their arguments are known."""

    def __init__(self, gm: fx.GraphModule, **meta: Any) -> None:
        self.gm, self.meta = gm, meta

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.gm.graph.call_function(target, args, kwargs)
        node.meta.update(self.meta)
        if all("val" in n.meta for n in node.all_input_nodes) and "fake_mode" in self.gm.meta:
            # Without the Python dispatcher, some kernels would fix the number of tokens.
            with self.gm.meta["fake_mode"], torch.no_grad(), enable_python_dispatcher():
                args, kwargs = fx.map_arg((args, kwargs), lambda n: n.meta["val"])
                node.meta["val"] = target(*args, **kwargs)
        return node

    def shaped(self, val: Any, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add a node whose result is known to look like ``val``."""
        node = self.gm.graph.call_function(target, args, kwargs)
        node.meta.update(self.meta, val=val)
        return node

    def constant(self, name: str, value: Tensor) -> Node:
        name = next(f"{name}_{i}" for i in range(2**31) if not hasattr(self.gm, f"{name}_{i}"))
        self.gm.register_buffer(name, value.to(self.gm.meta["device"]))
        node = self.gm.graph.get_attr(name)
        value, mode = getattr(self.gm, name), self.gm.meta.get("fake_mode")
        node.meta["val"] = mode.from_tensor(value, static_shapes=True) if mode else value.to("meta")
        return node

    def size(self, size: Size) -> Node | int:
        if not size.per_token:
            return size.fixed
        node = find(self.gm, aten.sym_size.int)[0]
        node = node if size.per_token == 1 else self(operator.mul, node, size.per_token)
        return self(operator.add, node, size.fixed) if size.fixed else node

    def reshape(self, node: Node, shape: Iterable[Size | int]) -> Node:
        wanted = [Size(0, s) if isinstance(s, int) else s for s in shape]
        if wanted == sizes(node):
            return node
        return self(aten.reshape.default, node, [self.size(s) for s in wanted])

    def permute(self, node: Node, order: list[int]) -> Node:
        return node if order == sorted(order) else self(aten.permute.default, node, order)

    def select(self, node: Node, dim: int, index: list[int]) -> Node:
        """``index_select``, as a slice where one will do."""
        if index != list(range(index[0], index[0] + len(index))):
            chosen = self.constant("index", torch.tensor(index))
            return self(aten.index_select.default, node, dim, chosen)
        if is_tensor(node) and sizes(node)[dim] == Size(0, len(index)):
            return node
        return self(aten.slice.Tensor, node, dim, index[0], index[-1] + 1)


@contextmanager
def before(gm: fx.GraphModule, node: Node, **meta: Any) -> Iterator[Emitter]:
    with gm.graph.inserting_before(node):
        yield Emitter(gm, module=node.meta.get("module"), **meta)
