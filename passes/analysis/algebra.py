"""Building score formulas, with constants folded as they appear."""

from collections import Counter

import torch
from torch import Tensor

from sh_compile.ops.formula import SCORE, Apply, Formula, Number, PerHead, Variable, evaluate, walk

Affine = dict[Variable | None, float]  # the coefficient of each variable; None has the constant


def is_known(formula: Formula) -> bool:
    """Return whether a formula is a constant, or one constant for each head."""
    return not isinstance(formula, Apply | Variable)


def known(values: Tensor) -> Number | PerHead:
    """Return a scalar, or a tensor with one value for each head, as a formula."""
    flat = values.reshape(-1).tolist()
    return flat[0] if len(set(flat)) == 1 else PerHead(tuple(flat))


def as_tensor(formula: Formula) -> Tensor:
    """Return a constant formula as a tensor. This is the inverse of ``known``."""
    return evaluate(formula, {"score": torch.zeros((), dtype=torch.float64)}, (), (-1,))


def call(op: str, *args: Formula) -> Formula:
    """Return the formula ``op(*args)``, simplified."""
    if op != "table" and all(map(is_known, args)):
        return known(as_tensor(Apply(op, args)))
    if op == "where" and (isinstance(args[0], Number) or args[1] == args[2]):
        return args[1] if args[0] else args[2]
    if op in ("add", "mul", "bitwise_and", "bitwise_or") and isinstance(args[0], Number):
        args = args[::-1]
    if len(args) == 2 and isinstance(args[1], Number):
        x = args[0]
        number = args[1]
        scales = SCORE in walk(x)  # elsewhere a changed last bit could move a rounded position
        if op == "div" and number and scales:
            return call("mul", x, 1 / number)
        if (op, number) in (("add", 0), ("sub", 0), ("mul", 1)):
            return x
        if (op, number) == ("mul", 0):
            return number
        inner = x.args[1] if isinstance(x, Apply) and x.op == op == "mul" else None
        if scales and isinstance(x, Apply) and isinstance(inner, Number):
            return call(op, x.args[0], inner * number)
        if op in ("bitwise_and", "bitwise_or") and isinstance(number, bool):
            return x if number == (op == "bitwise_and") else number
    return Apply(op, args)


def affine(formula: Formula) -> Affine | None:
    """Return a formula as a weighted sum of variables, or None if it is not one."""
    if isinstance(formula, Variable):
        return {formula: 1}
    if isinstance(formula, Number):
        return {None: formula}
    if isinstance(formula, PerHead):
        return None
    first, second = (*formula.args, 0)[:2]
    if formula.op == "mul" and isinstance(second, Number):
        weights = (second, 0.0)
    elif formula.op == "int" and all(float(c).is_integer() for c in (affine(first) or {}).values()):
        weights = (1, 0)
    elif formula.op in (sums := {"add": (1, 1), "sub": (1, -1), "neg": (-1, 0), "float": (1, 0)}):
        weights = sums[formula.op]
    else:
        return None
    total: Counter[Variable | None] = Counter()
    for weight, term in zip(weights, (affine(first), affine(second)), strict=True):
        if term is None:
            return None
        total.update({name: weight * coefficient for name, coefficient in term.items()})
    return {name: coefficient for name, coefficient in total.items() if coefficient}
