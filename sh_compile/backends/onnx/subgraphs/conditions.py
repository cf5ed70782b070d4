"""Keeping the guards of a traced subgraph, such as a vision encoder, in its ONNX file.

Tracing takes the one path that the example's sizes choose, and notes why as *guards*, such as
``height > 64``. torch's ONNX exporter drops them, and other sizes would then get a wrong result. So
the graph gets one more output, which says whether the guards hold for the given inputs.
"""

import functools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from ....layout.formats.onnx_manifest import HOLDS
from ..export.builder import Builder, expression

# For each function of sympy or torch: the ONNX operator that joins its operands, and perhaps a
# second that is applied to the result. All sizes are taken as float64, which holds them exactly.
OPERATORS = {name: [name] for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or", "Not")} | {
    "Equality": ["Equal"], "Unequality": ["Equal", "Not"], "LessThan": ["LessOrEqual"],
    "GreaterThan": ["GreaterOrEqual"], "StrictLessThan": ["Less"], "StrictGreaterThan": ["Greater"],
    "FloorDiv": ["Div", "Floor"], "CleanDiv": ["Div"], "IntTrueDiv": ["Div"],
    "FloatTrueDiv": ["Div"], "FloatPow": ["Pow"], "PowByNatural": ["Pow"], "ToFloat": ["Identity"],
    "FloorToInt": ["Floor"], "CeilToInt": ["Ceil"], "OpaqueUnaryFn_sqrt": ["Sqrt"],
}  # fmt: skip


def add_conditions(model: ir.Model, traced: Mapping[ir.Value, Tensor]) -> None:
    """Add the output ``holds``, which is true for the input sizes that the graph is right for.

    ``traced`` has the fake tensor that stood for each of the graph's inputs. An input that the
    graph does not compute with stays unused, unless its sizes had a say in the path.
    """
    all_sizes: list[int | torch.SymInt] = [size for x in traced.values() for size in x.shape]
    # All symbolic sizes of a trace share one environment, which has the guards.
    env = next((size.node.shape_env for size in all_sizes if isinstance(size, torch.SymInt)), None)
    guards = [] if env is None else _guards(env)
    guarded = {symbol for guard in guards for symbol in guard.free_symbols}

    def is_free(size: int | torch.SymInt) -> bool:
        return expression(size).is_Symbol and _own_symbol(size) not in guarded

    builder = Builder(model)
    translator = _Translator(builder, env)
    sizes = [
        (size, translator.read_size(value, dim, size))
        for value, x in traced.items()
        if value.uses() or not all(map(is_free, x.shape))
        for dim, size in enumerate(x.shape)
    ]
    # The trace may have fixed a size, or found that it follows from others.
    conditions = [builder.op("Equal", given, translator(expression(size))) for size, given in sizes]
    conditions += map(translator, guards)
    always = builder.constant([True], torch.bool)
    holds = functools.reduce(functools.partial(builder.op, "And"), conditions, always)
    builder.add_output(HOLDS, holds, torch.tensor(True), [1])


def _guards(env: ShapeEnv) -> list[sympy.Basic]:
    """Return the guards and the assertions on the inputs' sizes, in a fixed order.

    Those on an *unbacked* size, which depends on the data, are left out. A trace cannot branch on
    such a size, so they are only assertions, and have chosen no path.
    """
    found = {guard.expr for guard in env.guards}
    found |= {check.expr for checks in env.deferred_runtime_asserts.values() for check in checks}
    on_inputs = (x for x in found if x.free_symbols and not free_unbacked_symbols(x))
    return sorted(on_inputs, key=str)


def _own_symbol(size: Any) -> sympy.Basic:
    """Return the symbol that a size had at first, before the trace put anything in its place."""
    return size.node._expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class _Translator:
    """Turns expressions of symbolic sizes into ONNX nodes, whose results have the shape [1]."""

    def __init__(self, builder: Builder, env: ShapeEnv | None) -> None:
        self.builder = builder
        self.replacements = {} if env is None else env.replacements
        self.symbols: dict[sympy.Basic, ir.Value] = {}

    def read_size(self, value: ir.Value, dim: int, size: int | torch.SymInt) -> ir.Value:
        """Add the node that reads a size of an input, and let it stand for the size's symbol."""
        given = self.builder.op("Shape", value, start=dim, end=dim + 1)
        given = self.builder.cast(given, torch.float64)
        for symbol in (_own_symbol(size), expression(size)):
            if symbol.is_Symbol:
                self.symbols.setdefault(symbol, given)
        return given

    def __call__(self, expr: sympy.Basic) -> ir.Value:
        op = self.builder.op
        if expr in self.symbols:
            return self.symbols[expr]
        if expr in self.replacements:  # a symbol that no input bears any more
            return self(self.replacements[expr])
        if expr.is_number:
            return self.builder.constant([float(expr)], torch.float64)
        name = type(expr).__name__
        operands = list(map(self, expr.args))
        if name in ("Mod", "PythonMod"):
            whole, part = operands
            return op("Sub", whole, op("Mul", part, op("Floor", op("Div", whole, part))))
        if name == "TruncToInt":  # int() rounds towards zero, and ONNX has no operator for that
            (x,) = operands
            return op("Mul", op("Sign", x), op("Floor", op("Abs", x)))
        if name not in OPERATORS:
            raise NotImplementedError(f"a condition on its sizes has {expr}")
        joining, *afterwards = OPERATORS[name]
        if len(operands) == 1:
            value = op(joining, operands[0])
        else:
            value = functools.reduce(functools.partial(op, joining), operands)
        return op(afterwards[0], value) if afterwards else value
