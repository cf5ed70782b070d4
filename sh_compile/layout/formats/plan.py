"""``sh_compile.plan``: a JSON file with a budget for each KV head of each layer."""

from typing import Annotated

from pydantic import Field

from . import JsonFormat

Count = Annotated[int, Field(strict=True, ge=1)]
Heads = Annotated[tuple[Count, ...], Field(min_length=1)]


class PlanFile(JsonFormat):
    NAME = "sh_compile.plan"
    VERSION = 1
    FAULT = "is not a valid plan"

    chunk: Count
    budgets: Annotated[tuple[Heads, ...], Field(min_length=1)]
