"""Translates a score formula (``ops/formula.py``) into the source of a Triton function.

    mul(tanh(score), 50.0)     ->     def score_function(score, query, key, head, tables):
                                          v0 = tanh(score)
                                          v1 = tl.full([1, 1], 50.0, tl.float32)
                                          v2 = v0 * v1
                                          return v2

Each value gets the type that torch gives it, so a bias that the model rounds to bfloat16 is rounded
here too. The source is made of the templates below and of numbers, never of the formula's text.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ops.formula import NARROW, Apply, Formula, Number, PerHead, Variable, evaluate

TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
}
VARIABLES = {"score": torch.float32, "query": torch.int64, "key": torch.int64, "head": torch.int64}

# A GPU approximates log and pow, and a last bit could move a rounded position to the next bucket.
# So log and pow are left out, as is every operation that makes an integer of a float.
ARITHMETIC = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "neg": "-{}",
    "abs": "tl.abs({})",
    "tanh": "tanh({})",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
}
ON_INTEGERS = {"floor_divide": "floor_divide({}, {})", "remainder": "remainder({}, {})"}
ON_BITS = {
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "bitwise_not": "~{}",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class UntranslatableError(ValueError):
    """The formula has an operation or a type that has no translation."""


class TableSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Value(NamedTuple):
    name: str
    example: Tensor  # on the meta device, for torch's rules of type promotion


def specs_of(tables: Sequence[Tensor]) -> tuple[TableSpec, ...]:
    return tuple(TableSpec(tuple(table.shape), table.dtype) for table in tables)


def can_translate(formula: Formula, tables: Sequence[Tensor]) -> bool:
    """Tell whether the Triton kernel can apply this formula. It must have no values per head."""
    try:
        translate(formula, specs_of(tables))
    except UntranslatableError:
        return False
    return True


def translate(formula: Formula, tables: Sequence[TableSpec]) -> list[str]:
    """Return the lines of the function's body. Its arguments broadcast to [queries, slots]."""
    translator = _Translator(tables)
    result = translator.value(formula)
    return [*translator.lines, f"return {_cast(result, torch.float32)}"]


class _Translator:
    def __init__(self, tables: Sequence[TableSpec]) -> None:
        self.specs = tables
        self.tables = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tables]
        self.variables = {
            name: torch.empty(1, 1, dtype=dtype, device="meta") for name, dtype in VARIABLES.items()
        }
        self.lines: list[str] = []

    def value(self, formula: Formula) -> _Value:
        """Add the lines that compute a formula."""
        if isinstance(formula, Variable) and formula.name in VARIABLES:
            return _Value(formula.name, self.variables[formula.name])
        if isinstance(formula, Variable | PerHead):
            raise UntranslatableError(f"the kernel is not given {formula}")
        if not isinstance(formula, Apply):
            example = self._example(formula)
            expression = f"tl.full([1, 1], {_literal(formula)}, {_type(example.dtype)})"
        elif formula.op == "table":
            expression = self._lookup(formula)
            example = self._example(formula)
        else:
            args = [self.value(arg) for arg in formula.args]
            example = self._example(formula)
            expression = _apply(formula.op, args, example.dtype)
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return _Value(name, example)

    def _example(self, formula: Formula) -> Tensor:
        return evaluate(formula, self.variables, self.tables, head_shape=())

    def _lookup(self, formula: Apply) -> str:
        number, *index = formula.args
        assert isinstance(number, int)
        shape = self.specs[number].shape
        _type(self.specs[number].dtype)  # raises for a type that the kernel cannot load
        offsets = [
            f"inside({_cast(self.value(i), torch.int64)}, {size}) * {math.prod(shape[dim + 1 :])}"
            for dim, (i, size) in enumerate(zip(index, shape, strict=True))
        ]
        return f"tl.load(tables[{number}] + ({' + '.join(offsets)}))"


def _apply(op: str, args: Sequence[_Value], result: torch.dtype) -> str:
    """Return the expression for ``op(*args)``, whose type in torch is ``result``."""
    # Like torch, compute 16-bit floats in float32, and round the result.
    wide = torch.float32 if result.is_floating_point else result
    if op in ("bool", "int", "float", *NARROW):
        return _convert(op, args[0], result)
    if op == "logical_not":
        return f"{args[0].name} == 0"
    if op == "where":
        return f"tl.where({args[0].name}, {_cast(args[1], result)}, {_cast(args[2], result)})"
    if op in COMPARISONS:
        common = torch.result_type(args[0].example, args[1].example)
        return f"{_cast(args[0], common)} {COMPARISONS[op]} {_cast(args[1], common)}"
    if op in ON_BITS:
        template = ON_BITS[op]
    elif op in ON_INTEGERS and not result.is_floating_point:
        template = ON_INTEGERS[op]
    elif op in ARITHMETIC and result != torch.bool:
        template = ARITHMETIC[op]
    else:
        raise UntranslatableError(f"the kernel has no {op} of {result}")
    if template.count("{}") != len(args):
        raise UntranslatableError(f"the kernel has no {op} of {len(args)} operands")
    expression = template.format(*(_cast(arg, wide) for arg in args))
    return expression if wide == result else f"({expression}).to({_type(result)})"


def _convert(op: str, value: _Value, result: torch.dtype) -> str:
    if op == "bool":
        return f"{value.name} != 0"
    if value.example.is_floating_point() and not result.is_floating_point:
        raise UntranslatableError("the kernel does not make integers of floats")
    if op in NARROW:
        return f"{_cast(value, result)}.to({_type(getattr(torch, op))}).to({_type(result)})"
    return _cast(value, result)


def _cast(value: _Value, dtype: torch.dtype) -> str:
    return value.name if value.example.dtype == dtype else f"{value.name}.to({_type(dtype)})"


def _type(dtype: torch.dtype) -> str:
    if dtype not in TYPES:
        raise UntranslatableError(f"the kernel does not compute in {dtype}")
    return TYPES[dtype]


def _literal(number: Number) -> str:
    if isinstance(number, float):
        with np.errstate(over="ignore"):
            rounded = float(np.float32(number))
        return repr(rounded) if math.isfinite(rounded) else f'float("{rounded}")'
    return str(int(number))
