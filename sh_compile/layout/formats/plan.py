"""``sh_compile.plan``: JSON."""

from typing import Annotated

from pydantic import Field

from . import Format

Count = Annotated[int, Field(strict=True, ge=1)]
Heads = Annotated[tuple[Count, ...], Field(min_length=1)]


class PlanFile(Format):
    NAME, VERSION, FAULT = "sh_compile.plan", 1, "is not a valid plan"

    chunk: Count
    budgets: Annotated[tuple[Heads, ...], Field(min_length=1)]
