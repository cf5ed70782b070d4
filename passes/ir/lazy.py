"""A graph module that generates its Python code only when the code is needed."""

from typing import Any

from torch import fx


class _Pending:
    """Stands for ``forward``, and generates the code as soon as it is looked up."""

    def __get__(self, gm: "LazyGraphModule | None", owner: type) -> Any:
        if gm is None:
            return self
        gm.generate_code()
        return gm.forward


class LazyGraphModule(fx.GraphModule):
    """Most graphs are rewritten again before they run, and their code would be thrown away.

    Unlike torch's own lazy module, it hands out the real ``forward``, which a caller may keep.
    """

    def recompile(self) -> None:  # type: ignore[override]
        type(self).forward = _Pending()  # type: ignore[assignment]  # each module has its own class

    def generate_code(self) -> None:
        if isinstance(type(self).forward, _Pending):
            super().recompile()

    @property
    def code(self) -> str:
        self.generate_code()
        return super().code

    def __str__(self) -> str:
        self.generate_code()
        return super().__str__()

    def __reduce__(self) -> Any:
        return fx.GraphModule(self, self.graph).__reduce__()
