"""Which score formulas (``ops/formula.py``) the attention kernels compute.

Both kernels take the same, so that a saved folder runs on either device. Triton is given a formula
as source (``gpu/score_function.py``), and C++ interprets its text (``formula.h``).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.formula import SCORE, Apply, Formula, walk
from .gpu import can_translate

WIDE_TABLES = (torch.float32, torch.int64, torch.bool)
NARROW_TABLES = (torch.float16, torch.bfloat16)


def kernels_compute(formula: Formula, tables: Sequence[Tensor]) -> bool:
    """Tell whether the kernels can apply this formula. It must have no values per head."""
    has_known_types = all(table.dtype in (*WIDE_TABLES, *NARROW_TABLES) for table in tables)
    calls = (part for part in walk(formula) if isinstance(part, Apply))
    return (
        has_known_types
        and can_translate(formula, tables)
        and not any(_may_compute_in_16_bits(call, tables) for call in calls)
    )


def _may_compute_in_16_bits(call: Apply, tables: Sequence[Tensor]) -> bool:
    """The C++ kernel widens a 16-bit table as it reads it, but torch only if it meets a score."""
    if call.op in ("float", "float16", "bfloat16"):
        return False
    if call.op in ("add", "sub", "mul") and SCORE in walk(call):
        return False
    return any(_reads_narrow_table(arg, tables) for arg in call.args)


def _reads_narrow_table(formula: Formula, tables: Sequence[Tensor]) -> bool:
    if not isinstance(formula, Apply) or formula.op != "table":
        return False
    number = formula.args[0]
    assert isinstance(number, int)
    return tables[number].dtype in NARROW_TABLES
