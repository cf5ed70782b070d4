"""The table of rules, each of which translates an ATen operation, and the helper that they use."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from ..builder import Builder, Size, expression

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule for the ATen operations with these names."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def shape_of(x: Tensor) -> list[Size]:
    return [*x.shape, 2] if x.is_complex() else list(x.shape)


def same_shape(a: Tensor, b: Tensor) -> bool:
    return list(map(expression, a.shape)) == list(map(expression, b.shape))


class Translator:
    """Emits ONNX nodes whose operands may also be traced tensors and Python numbers."""

    def __init__(self, builder: Builder, value: Callable[[Tensor], ir.Value]) -> None:
        self.builder = builder
        self._value = value
        self.sizes = builder.sizes
        self.constant = builder.constant

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        values = [self._value(x) if isinstance(x, Tensor) else x for x in inputs]
        return self.builder.op(kind, *values, **attributes)

    def of(self, x: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Return a tensor or a number as an ONNX value, cast to ``dtype`` if that is given."""
        if not isinstance(x, Tensor | ir.Value):
            return self.constant(x, dtype or torch.int64)
        value = self._value(x) if isinstance(x, Tensor) else x
        return value if dtype is None else self.builder.cast(value, dtype.to_real())

    def typed(self, value: ir.Value, like: Tensor) -> ir.Value:
        """Record that ``value`` has the type and shape of ``like``."""
        value.dtype = from_torch_dtype(like.dtype.to_real())
        return self.builder.note_shape(value, shape_of(like))

    def shaped(self, x: Any, out: Tensor) -> ir.Value:
        """Reshape ``x`` to the shape of ``out``."""
        return self.builder.reshape(self.of(x), shape_of(out))

    def slice(self, x: Any, dim: int, start: Size, end: Size, step: int = 1) -> ir.Value:
        return self("Slice", x, *(self.sizes([n]) for n in (start, end, dim, step)))
