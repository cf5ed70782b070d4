"""Prove that a model gives each row of a batch the logits that it gives the row alone.

The export is of one row, and says nothing about that. So the model is traced again with a symbolic
number of rows, as a *sketch*: a light trace that is only read (``sketch.py``). ``verify_rows`` then
checks each of its operations. A model that takes batches but has no such sketch is refused.
"""

from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..errors import UnsupportedModelError
from ..passes import (
    EXAMPLE_LENGTH,
    NoRuleError,
    compute_alike,
    holds_up_to,
    refusal,
    time_dims,
    verify_rows,
)
from . import lines
from .decoder import Decoder, device_of
from .patches import quietly
from .sketch import Example, Sketch, Sketcher
from .tracing import Tracing

# A trace fixes the number of rows if the model happens to compare it with an equal size. The second
# number tells that from a model that always fixes it.
EXAMPLE_ROWS = 7, 11
MOST_ROWS = 2**16  # a trace's guards must hold up to so many rows
UNPROVED = (
    "so sh_compile cannot show that a row's logits do not depend on the other rows of its batch. "
    "If each row is meant to be computed alone, say so, as in "
    "transform(model, call=lambda model, ids: model(ids[:1]))"
)


def prove_rows(
    tracing: Tracing, original: Decoder | None, name: str, length: int = EXAMPLE_LENGTH
) -> bool:
    """Refuse the model unless its rows are independent. Return whether it takes batches at all."""
    decomposed: set[Any] = set()
    while (sketch := _sketch(tracing, original, name, length, decomposed)) is not None:
        try:
            verify_rows(sketch.graph)
        except NoRuleError as error:
            # An operation without a rule may consist of others that have one. Trace again, in
            # parts.
            target = error.node.target
            is_composite = isinstance(target, torch._ops.OpOverload) and target._can_decompose()
            if not is_composite or target in decomposed:
                raise refusal(error.node, f"it has no rule for this, {UNPROVED}") from None
            decomposed.add(target)
        else:
            _prove_single_row(tracing, sketch, name, length, decomposed)
            return bool(time_dims(sketch.graph.graph.output_node().all_input_nodes[0]))
    return False


def _sketch(
    tracing: Tracing, original: Decoder | None, name: str, length: int, decomposed: Collection[Any]
) -> Sketch | None:
    """Return a sketch that holds for any number of rows from 2 on, or else refuse the model.

    Return None if the model itself fails on every batch.
    """
    for rows in EXAMPLE_ROWS:
        sketcher = Sketcher(Example(rows, length), decomposed)
        try:
            sketch = sketcher.trace(tracing.decoder, name)
        except Exception as error:
            # If the way to the error did not depend on the number of rows, all batches take it.
            is_for_any_rows = _hold_for_any_rows(sketcher.guards)
            if is_for_any_rows and original and _fails_on_batches(original, length):
                return None
            reason = f"it cannot be traced on a batch ({lines.describe_failure(error)}), {UNPROVED}"
            raise UnsupportedModelError(name, "forward", reason, lines.of_error(error)) from error
        if sketch.rows.is_number:
            continue
        if not _hold_for_any_rows(sketch.guards):
            reason = f"it branches on the number of rows, {UNPROVED}"
            raise UnsupportedModelError(name, "forward", reason)
        return sketch
    reason = f"it loops over the rows or fixes their number, {UNPROVED}"
    raise UnsupportedModelError(name, "forward", reason)


def _hold_for_any_rows(guards: Collection[sympy.Basic]) -> bool:
    on_rows = (x for x in guards if len(x.free_symbols) == 1 and not free_unbacked_symbols(x))
    return all(holds_up_to(guard, 2, MOST_ROWS) == MOST_ROWS for guard in on_rows)


@torch.no_grad()
def _fails_on_batches(original: Decoder, length: int) -> bool:
    """Return whether the model itself fails on batches, and so has no logits there to differ."""
    for rows in (2, 3, *EXAMPLE_ROWS):
        tokens = torch.zeros(rows, length, dtype=torch.int64, device=device_of(original))
        try:
            with quietly():
                original(tokens)
        except (AssertionError, RuntimeError, ValueError, NotImplementedError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
        else:
            return False
    return True


def _prove_single_row(
    tracing: Tracing, sketch: Sketch, name: str, length: int, decomposed: Collection[Any]
) -> None:
    """Refuse a model that computes something else for one row than for several.

    Tracing assumes that a symbolic size is not 1, so the sketch says nothing of ``if rows == 1``.
    Such tests are forced to their result for one row, and that path must compute the same.
    """

    def for_one_row() -> dict[sympy.Basic, bool]:
        """Return the last call's tests that differ between one row and two, as for one row."""
        on_rows = (test for test in tracing.tested if test.free_symbols == {sketch.rows})
        values = {test: [bool(test.subs(sketch.rows, n)) for n in (1, 2)] for test in on_rows}
        return {test: one for test, (one, two) in values.items() if one != two}

    if not (forced := for_one_row()):
        return
    reason = f"it takes another path for a single row, {UNPROVED}"
    tracing.forced = forced
    try:
        sketcher = Sketcher(Example(EXAMPLE_ROWS[0], length), decomposed)
        alone = sketcher.trace(tracing.decoder, name)
    except Exception as error:
        raise UnsupportedModelError(name, "forward", reason, lines.of_error(error)) from error
    finally:
        tracing.forced = {}
    if for_one_row().keys() - forced.keys() or not compute_alike(sketch.graph, alone.graph):
        raise UnsupportedModelError(name, "forward", reason)
