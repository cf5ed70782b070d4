"""Generating a graph module's Python code only when the code is needed.

Most graphs are rewritten again before they run, and their code would be thrown away. Unlike
torch's own lazy module, these hand out the real ``forward``, which a caller may keep.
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
    if type(gm.graph._codegen) is not fx.graph.CodeGen:  # it also sets attributes that others read
        _generate_code(gm)
        return
    vars(gm).pop("_code", None)
    for name in ("forward", "_code"):
        setattr(type(gm), name, _Pending(name))  # each graph module has a class of its own


class LazyGraphModule(fx.GraphModule):
    """A graph module whose ``recompile`` always waits."""

    recompile = defer_code  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        return fx.GraphModule(self, self.graph).__reduce__()
