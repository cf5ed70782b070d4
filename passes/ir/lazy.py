"""Generating a graph module's Python code only when the code is needed.

Most graphs are rewritten again before they run, and their code would be thrown away. torch has a
lazy graph module too, but its ``forward`` is a stub. Ours is the generated function, so a caller
may keep a reference to it.
"""

from typing import Any

from torch import fx

_generate_code = fx.GraphModule.recompile


class _Pending:
    """Stands for an attribute of a module, and generates the code when that is looked up."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, gm: fx.GraphModule | None, owner: type) -> Any:
        if gm is None:
            return self
        _generate_code(gm)
        return getattr(gm, self.name)


def defer_code(gm: fx.GraphModule) -> None:
    """Do what ``gm.recompile()`` does, but only once ``forward`` or ``code`` is looked up."""
    # For other code generators, `recompile` also sets attributes that are read without `forward`,
    # such as the pytree specs of an export. That cannot wait.
    if type(gm.graph._codegen) is not fx.graph.CodeGen:
        _generate_code(gm)
        return
    vars(gm).pop("_code", None)
    for name in ("forward", "_code"):
        setattr(type(gm), name, _Pending(name))  # each graph module has a class of its own


class LazyGraphModule(fx.GraphModule):
    """A graph module whose ``recompile`` waits until the code is needed."""

    recompile = defer_code  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        return fx.GraphModule(self, self.graph).__reduce__()
