"""Makes a Triton function of a translated score formula, and has the functions that it may call."""

import functools
import hashlib
import linecache

import triton
import triton.language as tl

from ...ops.formula import parse
from .score_function import TableSpec, translate


@functools.cache
def score_function(score: str, tables: tuple[TableSpec, ...]) -> triton.JITFunction:
    """Make the function ``(score, query, key, head, tables) -> score`` for the kernels."""
    body = "".join(f"    {line}\n" for line in translate(parse(score), tables))
    # Triton's cache on disk tells functions apart by their names, among other things.
    name = f"score_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source = f"def {name}(score, query, key, head, tables):\n{body}"
    # Triton reads a function's source with `inspect`, which looks here for one without a file.
    filename = f"<sh_compile {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = dict(globals())
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh. Near 0 it takes the series, as a soft cap would magnify cancellation."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.03, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Compute the remainder with the divisor's sign, as in torch. Triton's has the dividend's."""
    rest = x % y
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return (x - remainder(x, y)) // y


@triton.jit
def inside(index: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Clamp an index into a table. Free slots and padding may ask for one outside."""
    index = tl.where(index < 0, index + size, index)
    return tl.minimum(tl.maximum(index, 0), size - 1).to(tl.int32)
