"""Searching, running and copying a graph."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx import Node

from sh_compile.errors import UnsupportedModelError
from .lazy import LazyGraphModule
from .meta import Facts, facts, origin
from .nodes import aten, is_size, op, source

Vertex = TypeVar("Vertex")


def placeholder(gm: fx.GraphModule, name: str) -> Node:
    """Return the graph's input of this name."""
    return next(n for n in gm.graph.find_nodes(op="placeholder") if n.target == name)


def find(gm: fx.GraphModule, target: Callable[..., Any]) -> list[Node]:
    """Return the nodes that call ``target``, in graph order."""
    return list(gm.graph.find_nodes(op="call_function", target=target))


def substitute(node: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Replace a node by another call that computes the same value."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args, kwargs)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)


def descendants(gm: fx.GraphModule, roots: Iterable[Node], *, sizes: bool = False) -> set[Node]:
    """Return the roots, and all nodes that are computed from the roots' values.

    With ``sizes``, the nodes that depend only on the roots' shapes count too. For the root
    ``tokens``, that adds ``arange(T)`` and the masks. The passes call the smaller set
    ``from_tokens``, and the larger ``varying``. All other nodes are constants.
    """
    found = set(roots)
    for node in gm.graph.nodes:
        if (sizes or not is_size(node)) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def reachable(
    roots: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]]
) -> set[Vertex]:
    """Return the roots, their neighbours, and so on."""
    found = set()
    todo = list(roots)
    while todo:
        if (vertex := todo.pop()) not in found:
            found.add(vertex)
            todo += neighbours(vertex)
    return found


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """Return the nodes and all that they are computed from, in graph order."""
    return sorted(reachable(nodes, lambda node: node.all_input_nodes))


def owner(node: Node) -> fx.GraphModule:
    """Return the module whose graph holds a node."""
    gm = node.graph.owning_module
    assert gm is not None
    return gm


def attribute(gm: fx.GraphModule, node: Node) -> Any:
    """Return the tensor that a ``get_attr`` node reads."""
    return operator.attrgetter(str(node.target))(gm)


@torch.no_grad()
def compute(gm: fx.GraphModule, node: Node, tokens: Tensor | None = None) -> Any:
    """Run just the part of the graph that a node needs, and return the node's value.

    Without ``tokens``, the node must be a constant.
    """
    values: dict[Node, Any] = {}
    for n in ancestors([node]):
        if n.op == "call_function":
            args, kwargs = fx.map_arg((n.args, n.kwargs), values.__getitem__)
            values[n] = n.target(*args, **kwargs)  # type: ignore[operator]
        else:
            values[n] = attribute(gm, n) if n.op == "get_attr" else tokens
    # A pass may fold the result into the graph, or rest a proof on it. The graph then no longer
    # follows edits to these weights, so they are noted.
    if tokens is None:
        facts(gm).evaluated |= {values[n].data_ptr() for n in values if n.op == "get_attr"}
    return values[node]


def module_path(node: Node) -> str:
    """Return the path of the innermost module of the user's model that made a node."""
    return origin(node).module or facts(owner(node)).model


def refusal(node: Node, reason: str) -> UnsupportedModelError:
    """Return the error that refuses the model, naming the node's module, operation and line."""
    name = str(node.target) if str(node.target).startswith("aten.") else op(node)
    return UnsupportedModelError(module_path(node), name, reason, origin(node).line)


def add_input(gm: fx.GraphModule, name: str) -> Node:
    """Add an input after the graph's other inputs."""
    with gm.graph.inserting_before(next(n for n in gm.graph.nodes if n.op != "placeholder")):
        return gm.graph.placeholder(name)


def finish(gm: fx.GraphModule) -> fx.GraphModule:
    """Remove dead code and regenerate the module's code, as each pass does last."""
    # A later pass may need the number of tokens, even if the model does not.
    length = [n for n in find(gm, aten.sym_size.int)[:1] if source(n).target == "tokens"]
    gm.graph.eliminate_dead_code(lambda n: n.op in ("placeholder", "output") or n in length)
    gm.graph.lint()
    gm.recompile()
    return gm


def clone(gm: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a graph that can be rewritten on its own. The weights are shared."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    copy = LazyGraphModule(gm, graph)
    copy.meta = {name: replace(x) for name, x in gm.meta.items() if isinstance(x, Facts)}
    return copy
