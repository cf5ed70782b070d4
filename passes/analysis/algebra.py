"""Building score formulas, with constants folded as they appear.

    call("mul", call("mul", SCORE, 0.5), 0.5)    ->    mul(score, 0.25)
    affine(sub(query, add(key, 3)))              ->    {query: 1, key: -1, None: -3}

A *score formula* says what an attention does to one score before the softmax, in terms of the raw
``score`` and the positions ``query`` and ``key`` (``ops/formula.py``).
"""

from collections import Counter

import torch
from torch import Tensor

from sh_compile.ops.formula import SCORE, Apply, Formula, Number, PerHead, Variable, evaluate, walk

Affine = dict[Variable | None, float]  # the coefficient of each variable; None has the constant

OPERAND_WEIGHTS = {"add": (1, 1), "sub": (1, -1), "neg": (-1, 0), "float": (1, 0)}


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
    # These commute. With the number second, the rules below need only one form.
    if op in ("add", "mul", "bitwise_and", "bitwise_or") and isinstance(args[0], Number):
        args = args[::-1]
    if len(args) == 2 and isinstance(args[1], Number):
        x = args[0]
        number = args[1]
        # Merging factors changes the last bit. In a score that is harmless, but a position may be
        # rounded to an index afterwards, and then move by one.
        is_on_score = SCORE in walk(x)
        if op == "div" and number and is_on_score:
            return call("mul", x, 1 / number)
        if (op, number) in (("add", 0), ("sub", 0), ("mul", 1)):
            return x
        if (op, number) == ("mul", 0):
            return number
        inner = x.args[1] if isinstance(x, Apply) and x.op == op == "mul" else None
        if is_on_score and isinstance(x, Apply) and isinstance(inner, Number):
            return call(op, x.args[0], inner * number)
        if op in ("bitwise_and", "bitwise_or") and isinstance(number, bool):
            neutral = op == "bitwise_and"  # x & True and x | False are x
            return x if number == neutral else number
    return Apply(op, args)


def affine(formula: Formula) -> Affine | None:
    """Return a formula as a weighted sum of variables, or None if it is not one."""
    if isinstance(formula, Variable):
        return {formula: 1}
    if isinstance(formula, Number):
        return {None: formula}
    if isinstance(formula, PerHead):
        return None
    # Every affine operation is weights[0] * first + weights[1] * second.
    first = formula.args[0]
    second = formula.args[1] if len(formula.args) > 1 else 0
    if formula.op == "mul" and isinstance(second, Number):
        weights = (second, 0.0)
    elif formula.op == "int" and all(float(c).is_integer() for c in (affine(first) or {}).values()):
        weights = (1, 0)  # the cast has nothing to round
    elif formula.op in OPERAND_WEIGHTS:
        weights = OPERAND_WEIGHTS[formula.op]
    else:
        return None
    total: Counter[Variable | None] = Counter()
    for weight, term in zip(weights, (affine(first), affine(second)), strict=True):
        if term is None:
            return None
        total.update({name: weight * coefficient for name, coefficient in term.items()})
    return {name: coefficient for name, coefficient in total.items() if coefficient}
