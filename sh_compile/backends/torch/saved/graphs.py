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

LIBRARIES = "aten", "prims", "sh_compile"
ARITHMETIC = "add sub mul truediv floordiv mod pow neg eq ne lt le gt ge getitem call"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ARITHMETIC.split()},
    **{name: getattr(torch, name) for name in ("sym_max", "sym_min", "sym_float", "sym_int")},
}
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
        return stored(op="output" if node.op == "output" else _name(node.target))

    def _weight(self, x: Tensor, path: object) -> str:
        if type(x) not in (Tensor, nn.Parameter):
            raise ValueError(f"{path} is a {type(x).__name__}, which safetensors cannot hold")
        if (key := (x.data_ptr(), x.dtype, x.shape, x.stride())) not in self._names:
            self._names[key] = name = f"{len(self.weights)}:{path}"
            self.weights[name] = x.detach()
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
    stored: Sequence[StoredNode], weights: Mapping[str, Tensor], device: torch.device
) -> fx.GraphModule:
    graph = fx.Graph()
    nodes = list[fx.Node]()
    members = dict[str, Any]()
    readers: dict[str, Callable[[Any], Any]] = {
        "node": nodes.__getitem__,
        "torch": vars(torch).__getitem__,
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
        name = f"{node.op}_{number}"
        args = tuple(value(node.args))
        if node.op == "input":
            nodes.append(graph.placeholder(name))
        elif node.op == "weight":
            members[name] = weights[args[0]]
            nodes.append(graph.get_attr(name))
        elif node.cell is not None:
            members[name := f"scan_{number}"] = Scan(read_graph(node.cell, weights, device))
            nodes.append(graph.call_module(name, args))
        elif node.op == "output":
            graph.output(*args)
        else:
            kwargs = {key: value(x) for key, x in node.kwargs.items()}
            nodes.append(graph.call_function(_function(node.op), args, kwargs))
    return fx.GraphModule(members, graph)


def _name(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload) and function.namespace in LIBRARIES:
        return str(function)
    if FUNCTIONS.get(name := function.__name__) is function:
        return name
    raise ValueError(f"the graph calls {function}, which is not a part of torch")


def _function(name: str) -> Callable[..., Any]:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name.partition(".")[0] not in LIBRARIES:
        raise KeyError(name)
    return operator.attrgetter(name)(torch.ops)
