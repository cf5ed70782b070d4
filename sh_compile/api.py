"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from .cache.budget import Budget
from .compiler import Settings, analyse
from .files import PathLike
from .hf.model import BudgetedModel
from .policies import Policy


def transform(
    model: nn.Module,
    budget: Budget | None = None,
    policy: str | Policy = "merge",
    kv_bits: int | None = None,
    backend: str = "inductor",
    chunk: int | None = None,
    repack: bool = False,
) -> BudgetedModel:
    """Rewrite a decoder to use a KV cache of fixed size. The model itself is not changed."""
    settings = Settings.checked(budget, policy, kv_bits, backend, chunk)
    program = analyse(model)
    if repack:
        program.repack()
    return program.build(settings)
