"""Keeping the guards of a traced subgraph.

Tracing takes one path for the example's sizes, and torch's exporter forgets on what conditions.
Other sizes would get a wrong result, so the graph gets an output that says whether they hold.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch import Tensor

from ....layout.formats.onnx_manifest import HOLDS
from ..export.builder import Builder

# From the names of sympy and torch to those of ONNX. All sizes are taken as float64.
OPERATORS = {name: [name] for name in ("Add", "Mul", "Pow", "Max", "Min", "And", "Or", "Not")} | {
    "Equality": ["Equal"], "Unequality": ["Equal", "Not"], "LessThan": ["LessOrEqual"],
    "GreaterThan": ["GreaterOrEqual"], "StrictLessThan": ["Less"], "StrictGreaterThan": ["Greater"],
    "FloorDiv": ["Div", "Floor"], "CleanDiv": ["Div"], "IntTrueDiv": ["Div"],
    "FloatTrueDiv": ["Div"], "FloatPow": ["Pow"], "PowByNatural": ["Pow"], "ToFloat": ["Identity"],
    "FloorToInt": ["Floor"], "TruncToInt": ["Floor"], "CeilToInt": ["Ceil"],
    "OpaqueUnaryFn_sqrt": ["Sqrt"],
}  # fmt: skip


def add_conditions(model: ir.Model, traced: Mapping[ir.Value, Tensor]) -> None:
    """Add the output ``holds``, which is true for the input sizes that the graph is right for.

    ``traced`` has the fake tensor that stood for each of the graph's inputs.
    """
    builder = Builder(model)
    op = builder.op
    sizes: list[tuple[Any, ir.Value]] = [
        (size, builder.cast(op("Shape", value, start=dim, end=dim + 1), torch.float64))
        for value, x in traced.items()
        for dim, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt)
    ]
    # A size has its own symbol, and may since have been found to follow from others.
    symbols = {e: x for s, x in sizes for e in (s.node._expr, s.node.expr) if e.is_Symbol}

    def evaluate(expr: sympy.Basic) -> ir.Value:
        if expr.is_Symbol:
            return symbols[expr]
        if expr.is_number:
            return builder.constant([float(expr)], torch.float64)
        if (name := type(expr).__name__) in ("Mod", "PythonMod"):
            whole, part = map(evaluate, expr.args)
            return op("Sub", whole, op("Mul", part, op("Floor", op("Div", whole, part))))
        if name not in OPERATORS:
            raise NotImplementedError(f"a condition on its sizes has {expr}")
        first, *then = OPERATORS[name]
        operands = list(map(evaluate, expr.args))
        joined = functools.reduce(functools.partial(op, first), operands)
        value = joined if operands[1:] else op(first, joined)
        return op(then[0], value) if then else value

    # All sizes share one ShapeEnv, so the first, if there is any, gives all the guards.
    guards = {g for size, _ in sizes[:1] for g in _guards(size) if g.free_symbols <= symbols.keys()}
    conditions = [op("Equal", given, evaluate(size.node.expr)) for size, given in sizes]
    conditions += map(evaluate, sorted(guards, key=str))
    always = builder.constant([True], torch.bool)
    holds = functools.reduce(functools.partial(op, "And"), conditions, always)
    builder.add_output(HOLDS, holds, torch.tensor(True), [1])


def _guards(size: torch.SymInt) -> Iterator[sympy.Basic]:
    env = size.node.shape_env
    yield from (guard.expr for guard in env.guards)
    yield from (check.expr for checks in env.deferred_runtime_asserts.values() for check in checks)
