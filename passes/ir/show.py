"""Graphs as text for people, and a way to see one before and after each pass."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

from torch import fx

from .nodes import op

Numbers = dict[str, dict[str, int]]  # for each operation, the number of each of its nodes
Arguments = ParamSpec("Arguments")
Rewrite = Callable[Concatenate[fx.GraphModule, Arguments], fx.GraphModule]


class _Name(str):
    """A string that ``repr`` gives without quotes, also inside a list of arguments."""

    __repr__ = str.__str__


def show_graph(gm: fx.GraphModule, numbers: Numbers | None = None) -> str:
    """Return a graph as text, with each result named by its operation and a count.

    Calls that share ``numbers`` give a node the same name, so that a diff shows only what changed.
    """
    names: dict[fx.Node, _Name] = {}
    numbers = {} if numbers is None else numbers

    def show(argument: Any) -> str:
        """Return an argument as text, with each node in it replaced by its name."""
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
            alike = numbers.setdefault(function.strip("_"), {})
            number = alike.setdefault(node.name, len(alike) + 1)
            names[node] = _Name(f"{function.strip('_')}_{number}")
            shown = {k: v for k, v in node.kwargs.items() if k not in ("device", "pin_memory")}
            given = [*map(show, node.args), *(f"{k}={show(v)}" for k, v in shown.items())]
            lines.append(f"    {names[node]} = {function}({', '.join(given)})")
    inputs = ", ".join(names[node] for node in gm.graph.find_nodes(op="placeholder"))
    return "\n".join([f"def forward({inputs}):", *lines])


@dataclass(frozen=True)
class Change:
    """What one pass did, as text."""

    before: str
    after: str

    @property
    def diff(self) -> str:
        """The lines that went, after ``-``, and those that came, after ``+``."""
        lines = difflib.unified_diff(self.before.splitlines(), self.after.splitlines(), n=0)
        return "\n".join(line for line in list(lines)[2:] if not line.startswith("@@"))


_changes = ContextVar[dict[str, Change] | None]("changes", default=None)


@contextmanager
def watch_passes() -> Iterator[dict[str, Change]]:
    """Yield a dictionary that fills with each pass's name and the last change that it made."""
    changes: dict[str, Change] = {}
    token = _changes.set(changes)
    try:
        yield changes
    finally:
        _changes.reset(token)


def run(
    rewrite: Rewrite[Arguments],
    gm: fx.GraphModule,
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> fx.GraphModule:
    """Run a pass, and record its change if ``watch_passes`` is active."""
    if (changes := _changes.get()) is None:
        return rewrite(gm, *args, **kwargs)
    before = show_graph(gm, numbers := Numbers())
    gm = rewrite(gm, *args, **kwargs)
    changes[rewrite.__name__] = Change(before, show_graph(gm, numbers))
    return gm
