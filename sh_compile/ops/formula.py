"""Score formulas: what a model does to one attention score between ``q @ k`` and the softmax.

A formula is pointwise in the raw ``score``, the ``query`` and ``key`` positions and the head, so it
can be replayed on whichever keys a cache still holds. An attention node of an fx graph carries its
formula as text in the argument ``score``, and the tensors that it indexes in the list ``tables``::

    mul(tanh(mul(score, 0.02)), 50.0)          a soft cap
    add(score, mul([0.25, 0.0625], key))       ALiBi; a list has one value for each head
    where(table(0, query, key), score, -inf)   a mask, read as tables[0][query, key]

The variable ``length`` is the number of tokens in the whole sequence. The pass ``lift_masks``
removes it before the graph gets a cache. A Triton kernel cannot take a list of values per head, so
``tabulate_heads`` rewrites each list as ``table(n, head)``, where ``head`` is the query head.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Number = bool | int | float
NARROW = ("bfloat16", "float16", "int32", "int16", "int8", "uint8")  # casts that round or wrap


@dataclass(frozen=True)
class Variable:
    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class PerHead:
    values: tuple[Number, ...]

    def __repr__(self) -> str:
        return repr(list(self.values))


@dataclass(frozen=True)
class Apply:
    """``op`` is a pointwise function, ``table``, or a cast: int, float, bool or in ``NARROW``."""

    op: str
    args: tuple[Formula, ...]

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


Formula = Number | Variable | PerHead | Apply

SCORE, QUERY, KEY, LENGTH, HEAD = map(Variable, ("score", "query", "key", "length", "head"))


@torch.compiler.assume_constant_result
def parse(text: str) -> Formula:
    """Read a formula from the text that its ``repr`` gives."""

    def convert(node: ast.expr) -> Formula:
        if isinstance(node, ast.Call):
            return Apply(_known(ast.unparse(node.func)), tuple(map(convert, node.args)))
        if isinstance(node, ast.List):
            return PerHead(tuple(map(literal, node.elts)))
        if isinstance(node, ast.Name) and node.id not in ("inf", "nan"):
            return Variable(node.id)
        return literal(node)

    def literal(node: ast.expr) -> Number:
        code = ast.unparse(node)
        return float(code) if code.lstrip("-") in ("inf", "nan") else ast.literal_eval(node)

    return convert(ast.parse(text, mode="eval").body)


def _known(op: str) -> str:
    """Return ``op`` if it is ``table``, a cast or one of torch's tensor functions, or else raise.

    The text may come from a model that was saved to disk, and must not call arbitrary code.
    """
    is_table_or_cast = op in ("table", "bool", "int", "float", *NARROW)
    if not is_table_or_cast and (
        op.startswith("_") or not hasattr(torch._C._VariableFunctions, op)
    ):
        raise ValueError(f"a score formula cannot call {op}, which is not a function of tensors")
    return op


def walk(formula: Formula) -> Iterator[Formula]:
    """Yield a formula and all its parts, from the root down."""
    yield formula
    if isinstance(formula, Apply):
        for arg in formula.args:
            yield from walk(arg)


def rewrite(formula: Formula, rule: Callable[[Formula], Formula]) -> Formula:
    """Apply ``rule`` to every part, from the leaves up."""
    if isinstance(formula, Apply):
        formula = Apply(formula.op, tuple(rewrite(arg, rule) for arg in formula.args))
    return rule(formula)


def select_heads(formula: Formula, heads: Sequence[int]) -> Formula:
    """Return the formula of the given heads only, in the given order."""
    return rewrite(
        formula,
        lambda f: PerHead(tuple(f.values[h] for h in heads)) if isinstance(f, PerHead) else f,
    )


def tabulate_heads(formula: Formula, first: int) -> tuple[Formula, list[Tensor]]:
    """Move each list of values per head into a new table on the CPU, numbered from ``first``."""
    added: list[Tensor] = []

    def rule(part: Formula) -> Formula:
        if not isinstance(part, PerHead):
            return part
        dtype = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
        added.append(torch.tensor(part.values, dtype=dtype[_kind(part.values[0])], device="cpu"))
        return Apply("table", (first + len(added) - 1, HEAD))

    return rewrite(formula, rule), added


def evaluate(
    formula: Formula,
    variables: Mapping[str, Tensor],
    tables: Sequence[Tensor],
    head_shape: Sequence[int],
) -> Tensor:
    """Compute a formula on tensors that broadcast, in the type of ``variables["score"]``.

    A list of values per head is reshaped to ``head_shape``, so that it broadcasts against the
    scores: (H, G, 1, 1) for scores [..., H, G, queries, keys].
    """
    score = variables["score"]
    dtypes = {"bool": torch.bool, "int": torch.int64, "float": score.dtype}
    if isinstance(formula, Variable):
        return variables[formula.name]
    if isinstance(formula, PerHead):
        dtype = dtypes[_kind(formula.values[0])]
        if score.is_cuda:  # filled, for the same reason as a single number below
            numbers = [_within(x, dtype) for x in formula.values]
            each = [torch.full((), x, dtype=dtype, device=score.device) for x in numbers]
            return torch.stack(each).reshape(head_shape)
        return torch.tensor(formula.values, dtype=dtype, device=score.device).reshape(head_shape)
    if not isinstance(formula, Apply):
        dtype = dtypes[_kind(formula)]
        if score.is_cuda:  # where `torch.tensor` would wait for a copy, which no CUDA graph can
            return torch.full((), _within(formula, dtype), dtype=dtype, device=score.device)
        return torch.tensor(formula, dtype=dtype, device=score.device)
    if formula.op == "table":
        table_number, *index = formula.args
        assert isinstance(table_number, int)
        table = tables[table_number]
        return _read(table, [evaluate(i, variables, tables, head_shape) for i in index])
    args = [evaluate(arg, variables, tables, head_shape) for arg in formula.args]
    if formula.op in dtypes:
        return args[0].to(dtypes[formula.op])
    if formula.op in NARROW:
        narrow = getattr(torch, formula.op)
        return args[0].to(narrow).to(score.dtype if narrow.is_floating_point else torch.int64)
    return getattr(torch, formula.op)(*args)


def _within(number: Number, dtype: torch.dtype) -> Number:
    """Make an infinity of a float that is too large for the type, as ``torch.tensor`` does."""
    if dtype.is_floating_point and abs(number) > torch.finfo(dtype).max:
        return math.copysign(math.inf, number)
    return number


def _kind(number: Number) -> str:
    # Dynamo cannot trace `type` on a part of a constant.
    return "bool" if isinstance(number, bool) else "int" if isinstance(number, int) else "float"


def _read(table: Tensor, index: Sequence[Tensor]) -> Tensor:
    """Compute ``table[index]``, with each index clamped to the table's bounds.

    Padding tokens and cache slots that hold no token yet have positions that may lie outside the
    table. The attention mask hides whatever is read for them.
    """
    flat = None
    for i, size in zip(index, table.shape, strict=True):
        inside = torch.where(i < 0, i + size, i).clamp(0, size - 1)
        flat = inside if flat is None else flat * size + inside
    if flat is not None and flat.ndim == 0:  # torch would read its value, which a trace lacks
        return table.reshape(-1)[flat[None]][0]
    return table.reshape(-1)[flat]
