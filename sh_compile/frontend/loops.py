"""Read the source around a decision, to see whether Python keeps a record of its answer.

A *decision* is a Python branch on a value that depends on the tokens, such as ``if mask.any()``.

    for e in range(n):                      for e in range(n):
        if mask[e].any():                       if mask[e].any():
            out += expert(e)                        used += 1

The loop on the left keeps no record. One decision then cannot change what the code does at another,
except through tensors, which a trace shows. So a few traces stand for all combinations of answers.
The loop on the right keeps one, in ``used``.

Code that is not understood here counts as keeping a record, and so does source that cannot be
found.
"""

import ast
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

# These statements leave a loop early, or reach beyond the function's own variables.
ESCAPES = ast.Break, ast.Return, ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.Delete


class _Place(NamedTuple):
    """Where a line stands in its file's syntax tree."""

    function: ast.FunctionDef
    statements: list[ast.stmt]  # those that hold the line, from the outermost in


def is_while(frame: FrameType) -> bool:
    """Return whether a frame is testing the condition of a ``while`` loop."""
    place = _place(frame.f_code.co_filename, frame.f_lineno)
    return place is not None and isinstance(place.statements[-1], ast.While)


def is_assert(frame: FrameType) -> bool:
    """Return whether a frame is testing the condition of an ``assert``."""
    place = _place(frame.f_code.co_filename, frame.f_lineno)
    return place is not None and isinstance(place.statements[-1], ast.Assert)


def keeps_no_record(frame: FrameType, is_opaque: Callable[[object], bool]) -> bool:
    """Return whether only opaque values outlive the code that a frame's decision guards.

    A value is opaque if Python can learn nothing from it but by another decision, as from a traced
    tensor.
    """
    place = _place(frame.f_code.co_filename, frame.f_lineno)
    if place is None or place.function.name != frame.f_code.co_name:
        return False
    outliving = _outliving_names(frame.f_code.co_filename, frame.f_lineno)
    values = frame.f_locals
    return outliving is not None and all(is_opaque(values.get(x)) for x in outliving)


@functools.lru_cache(maxsize=256)
def _place(file: str, line: int) -> _Place | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    holders = [
        node
        for node in ast.walk(tree)  # breadth first, so the outer ones come first
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    for number, node in reversed(list(enumerate(holders[:-1]))):
        if isinstance(node, ast.FunctionDef):
            return _Place(node, holders[number + 1 :])
    return None


@functools.lru_cache(maxsize=256)
def _outliving_names(file: str, line: int) -> frozenset[str] | None:
    """Return the variables that the guarded code sets, and that later code or a later turn reads.

    Return None if the code may keep a record in some other way.
    """
    place = _place(file, line)
    assert place is not None
    if isinstance(place.statements[-1], ast.Assert):
        return frozenset()
    if (region := _region(place)) is None or any(map(_may_keep_a_record, ast.walk(region))):
        return None
    inside = set(ast.walk(region))
    stored = set(_names(region, ast.Store))
    read_outside = {
        node.id
        for node in ast.walk(place.function)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node not in inside
    }
    read_first = set(_read_before_stored([region], set()))
    # `seen[e] = True` changes `seen` without storing to its name.
    indexed = {
        name
        for node in inside
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
        for name in _names(node.value, ast.Load)
    }
    return frozenset((stored & (read_outside | read_first)) | (indexed & read_first))


def _region(place: _Place) -> ast.stmt | None:
    """Return the outermost loop or the ``if`` whose course the decision changes."""
    asking: ast.stmt = place.statements[-1]
    if isinstance(asking, ast.Assign):  # hit = counts.nonzero(), for a loop further down
        (target, *others) = asking.targets
        if others or not isinstance(target, ast.Name):
            return None
        loops = (node for node in ast.walk(place.function) if isinstance(node, ast.For))
        users = [loop for loop in loops if target.id in _names(loop.iter, ast.Load)]
        if len(users) != 1 or list(_names(place.function, ast.Load)).count(target.id) != 1:
            return None
        if not _is_only_listed(asking.value):
            return None
        asking = users[0]
    if isinstance(asking, ast.For) and (asking.orelse or not _is_only_listed(asking.iter)):
        return None
    if not isinstance(asking, ast.For | ast.If):
        return None
    for node in ast.walk(place.function):
        if isinstance(node, ast.For | ast.While) and asking in ast.walk(node):
            return node
    return asking


def _is_only_listed(value: ast.expr) -> bool:
    """Return whether a list of experts is neither counted, numbered nor cut on its way."""
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        if value.func.attr in ("nonzero", "unique"):
            return True
        if value.func.attr not in ("tolist", "flatten", "view", "squeeze", "cpu"):
            return False
        value = value.func.value
    return isinstance(value, ast.Name)


def _may_keep_a_record(node: ast.AST) -> bool:
    """Return whether a syntax node may change more than a local variable or a tensor."""
    if isinstance(node, ast.Attribute):
        return isinstance(node.ctx, ast.Store)
    # A call for its effect, such as `append`. An in-place method, as `add_`, is a tensor's.
    if isinstance(node, ast.Expr):
        called = node.value.func if isinstance(node.value, ast.Call) else None
        return called is not None and not getattr(called, "attr", "").endswith("_")
    if isinstance(node, ast.Call):
        return getattr(node.func, "id", getattr(node.func, "attr", "")) in ("next", "pop")
    return isinstance(node, ESCAPES)


def _names(node: ast.AST, use: type[ast.expr_context]) -> Iterator[str]:
    return (x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use))


def _read_before_stored(statements: Sequence[ast.stmt], stored: set[str]) -> Iterator[str]:
    """Yield the variables that may be read with a value from before. ``stored`` is updated."""
    for statement in statements:
        if isinstance(statement, ast.If):
            yield from set(_names(statement.test, ast.Load)) - stored
            if not any(isinstance(x, ast.BoolOp | ast.IfExp) for x in ast.walk(statement.test)):
                stored.update(_names(statement.test, ast.Store))  # by :=, which surely runs
            yield from _read_before_stored(statement.body, set(stored))
            yield from _read_before_stored(statement.orelse, set(stored))
        elif isinstance(statement, ast.For):
            yield from set(_names(statement.iter, ast.Load)) - stored
            targets = set(_names(statement.target, ast.Store))
            yield from _read_before_stored(statement.body, stored | targets)
            yield from _read_before_stored(statement.orelse, set(stored))
        elif isinstance(statement, ast.With):
            for item in statement.items:
                yield from set(_names(item, ast.Load)) - stored
            yield from _read_before_stored(statement.body, stored)
        else:
            yield from set(_names(statement, ast.Load)) - stored
            if isinstance(statement, ast.Assign):
                for target in statement.targets:
                    stored.update(_names(target, ast.Store))
            else:  # such as x += 1
                yield from set(_names(statement, ast.Store)) - stored
