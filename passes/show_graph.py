"""A graph as text for people: one line for each node."""

from __future__ import annotations

from typing import Any

from torch import fx

from .graphs import op


class _Name(str):
    __repr__ = str.__str__


def show_graph(gm: fx.GraphModule) -> str:
    """Inputs and weights go by their own names, and results by their operation and a count."""
    names: dict[fx.Node, _Name] = {}
    counts: dict[str, int] = {}

    def show(argument: Any) -> str:
        return repr(fx.map_arg(argument, names.__getitem__))

    lines = []
    for node in gm.graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            names[node] = _Name(node.target)
        elif node.op == "output":
            lines.append(f"    return {show(node.args[0])}")
        elif op(node) == "getitem":
            names[node] = _Name(f"{show(node.args[0])}[{node.args[1]}]")
        else:
            function = str(node.target) if node.op == "call_module" else op(node)
            counts[function] = counts.get(function, 0) + 1
            names[node] = _Name(f"{function.strip('_')}_{counts[function]}")
            keywords = (
                f"{k}={show(v)}"
                for k, v in node.kwargs.items()
                if k not in ("device", "pin_memory")
            )
            lines.append(
                f"    {names[node]} = {function}({', '.join([*map(show, node.args), *keywords])})"
            )
    inputs = ", ".join(names[node] for node in gm.graph.find_nodes(op="placeholder"))
    return "\n".join([f"def forward({inputs}):", *lines])
