"""Graphs of ATen operations as JSON, with their weights apart."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ....layout.formats.torch_manifest import StoredNode
from ....ops.recurrence import Scan
from ....passes import attribute
from .operations import find_operation, name_of

CALL = "call"  # of a block: a part of the step that is compiled once, and called for each layer
NAMED = torch.dtype | torch.layout | torch.memory_format


class GraphWriter:
    """Collects the weights of the graphs that it writes. Tied ones become one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.weights = dict[str, Tensor]()
        self._names: dict[object, str] = {}

    def write(self, gm: fx.GraphModule) -> list[StoredNode]:
        numbers = {node: number for number, node in enumerate(gm.graph.nodes)}
        return [self._node(gm, node, numbers) for node in numbers]

    def _node(self, gm: fx.GraphModule, node: fx.Node, numbers: dict[fx.Node, int]) -> StoredNode:
        if node.op == "placeholder":
            return StoredNode(op="input")
        if node.op == "get_attr":
            return StoredNode(op="weight", args=[self._weight(attribute(gm, node), node.target)])
        kwargs = {name: self._value(x, numbers) for name, x in node.kwargs.items()}
        stored = functools.partial(StoredNode, args=self._value(node.args, numbers), kwargs=kwargs)
        if node.op == "call_module":
            return stored(op="scan", cell=self.write(attribute(gm, node).cell))
        if isinstance(node.target, str):
            return stored(op="output")
        return stored(op=CALL if node.target is operator.call else name_of(node.target))

    def _weight(self, x: Tensor, path: object) -> str:
        if type(x) not in (Tensor, nn.Parameter):
            raise ValueError(f"{path} is a {type(x).__name__}, which safetensors cannot hold")
        key = x.data_ptr(), x.dtype, x.shape, x.stride()
        if key not in self._names:
            self._names[key] = f"{len(self.weights)}:{path}"
            self.weights[self._names[key]] = x.detach()
        return self._names[key]

    def _value(self, x: Any, numbers: dict[fx.Node, int]) -> Any:
        if isinstance(x, list | tuple):
            return [self._value(part, numbers) for part in x]
        if isinstance(x, fx.Node):
            return {"node": numbers[x]}
        if isinstance(x, torch.device):
            return {"device": None if x == self.device else str(x)}
        if isinstance(x, NAMED):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, complex) or (isinstance(x, float) and not math.isfinite(x)):
            return {type(x).__name__: str(x)}
        return x


def read_graph(
    stored: Sequence[StoredNode],
    weights: Mapping[str, Tensor],
    device: torch.device,
    calls_blocks: bool = False,
) -> fx.GraphModule:
    """Build a graph from its stored nodes, or raise if it names anything but tensor operations.

    A graph that ``calls_blocks`` takes a list of functions as its first input.
    """
    graph = fx.Graph()
    nodes = list[fx.Node]()
    members = dict[str, Any]()
    readers: dict[str, Callable[[Any], Any]] = {
        "node": nodes.__getitem__,
        "torch": _named_constant,
        "float": float,
        "complex": complex,
        "device": lambda name: torch.device(name or device),
    }

    def value(x: Any) -> Any:
        if isinstance(x, dict):
            ((kind, content),) = x.items()
            return readers[kind](content)
        return list(map(value, x)) if isinstance(x, list) else x

    for number, node in enumerate(stored):
        args = tuple(value(node.args))
        kwargs = {key: value(x) for key, x in node.kwargs.items()}
        if node.op == "input":
            nodes.append(graph.placeholder(f"input_{number}"))
        elif node.op == "weight":
            members[f"weight_{number}"] = weights[args[0]]
            nodes.append(graph.get_attr(f"weight_{number}"))
        elif node.op == "scan" and node.cell is not None:
            members[f"scan_{number}"] = Scan(read_graph(node.cell, weights, device))
            nodes.append(graph.call_module(f"scan_{number}", args))
        elif node.op == "output":
            (results,) = args
            graph.output(results)
        elif node.op == CALL and calls_blocks and _is_block(args[0], nodes[0]):
            nodes.append(graph.call_function(operator.call, args))
        else:
            nodes.append(graph.call_function(find_operation(node.op, args, kwargs), args, kwargs))
    return fx.GraphModule(members, graph)


def _named_constant(name: str) -> object:
    constant = vars(torch).get(name)
    if not isinstance(constant, NAMED):
        raise ValueError(f"torch.{name} is not a type, a layout or a memory format")
    return constant


def _is_block(function: object, first: fx.Node) -> bool:
    """Return whether ``function`` is an item of the graph's first input, the list of blocks."""
    if not isinstance(function, fx.Node) or function.target is not operator.getitem:
        return False
    return first.op == "placeholder" and function.args[0] is first
