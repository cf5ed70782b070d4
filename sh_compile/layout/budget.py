"""The ways to state a budget, and how each becomes a number of slots for every head.

A *slot* is the place of one token's key and value in a KV head. A *chunk* is the number of slots
that one eviction frees.
"""

from __future__ import annotations

import bisect
import numbers
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import check_count
from ..files import PathLike
from ..report import format_bytes
from .cache_spec import CacheSpec, PolicySpec
from .formats.plan import PlanFile
from .state import Layout

UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@dataclass(frozen=True)
class Plan:
    """A budget for each KV head of each layer, and the chunk that they were made for."""

    budgets: tuple[tuple[int, ...], ...]
    chunk: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "budgets", tuple(map(tuple, self.budgets)))
        check_count("a plan's chunk", self.chunk)
        if not self.budgets or not all(self.budgets):
            raise ValueError("a plan needs a budget for each head of each layer")
        for layer in self.budgets:
            for budget in layer:
                check_count("each budget of a plan", budget)

    @property
    def mean(self) -> float:
        return sum(map(sum, self.budgets)) / sum(map(len, self.budgets))

    def save(self, path: PathLike) -> None:
        PlanFile(chunk=self.chunk, budgets=self.budgets).write(path)

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        stored = PlanFile.read_file(path)
        return cls(stored.budgets, stored.chunk)


@dataclass(frozen=True)
class Bytes:
    """A budget of as many slots, the same for every head, as fit in so many bytes a sequence."""

    count: int


@dataclass(frozen=True)
class Ramp:
    """A budget that grows with the layer, as the Scissorhands paper advises.

    It goes from half the mean in the first layer to 1.5 times the mean in the last.
    """

    mean: int


@dataclass(frozen=True)
class Share:
    """A budget that is a fraction of the model's context length."""

    fraction: float

    def of(self, context_length: int | None) -> int:
        if context_length is None:
            raise ValueError(
                f"budget={self.fraction} is a share of the context length, and this model has "
                "none: give a number of slots"
            )
        return max(round(self.fraction * context_length), 1)


Budget = int | float | str | os.PathLike[str] | Sequence[int] | Plan
Sized = int | tuple[int, ...] | Plan | Bytes | Ramp
Parsed = Sized | Share


def default_budget(context_length: int | None) -> int:
    """Return a fifth of the context length, from 128 to 4096 slots; 1024 if there is none."""
    return 1024 if context_length is None else min(max(context_length // 5, 128), 4096)


def parse_size(text: str) -> int | None:
    """Return the bytes of a size such as ``"64MiB"``, or None if the text is no size."""
    size = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?b|b)", text.strip().lower())
    return int(float(size[1]) * UNITS[size[2]]) if size else None


def parse_budget(budget: Budget) -> Parsed:
    """Check everything about a budget that can be checked without the model."""
    if isinstance(budget, Plan):
        return budget
    if isinstance(budget, float):
        if not 0 < budget <= 1:
            raise ValueError(
                f"budget must be a positive integer, or a share up to 1.0, not {budget}"
            )
        return Share(budget)
    if isinstance(budget, str):
        if (size := parse_size(budget)) is not None:
            return Bytes(size)
        if ramp := re.fullmatch(r"ramp:(\d+)", budget):
            return Ramp(_slots(int(ramp[1])))
        if not budget.endswith(".json") and not os.path.isfile(budget):
            raise ValueError(
                f"budget {budget!r} is not a positive integer, a size such as '64MiB', "
                "'ramp:SLOTS' or the path of a plan"
            )
    if isinstance(budget, str | os.PathLike):
        return Plan.load(budget)
    return tuple(map(_slots, budget)) if isinstance(budget, Sequence) else _slots(budget)


def _slots(budget: Any) -> int:
    is_integer = isinstance(budget, numbers.Integral) and not isinstance(budget, bool)
    check_count("budget", int(budget) if is_integer else budget)
    return int(budget)


def check_fits(budget: int, chunk: int | None, policy: PolicySpec) -> int:
    """Return the chunk for a head with this budget, or raise if the policy needs more slots."""
    chunk = chunk or policy.default_chunk(budget)
    if budget < (least := policy.smallest_budget(chunk)):
        raise ValueError(
            f"budget {budget} is too small for the policy {policy.describe()}: "
            f"with a chunk of {chunk} it needs at least {least} slots"
        )
    return chunk


def lay_out(
    cache_spec: CacheSpec, budget: Sized, chunk: int | None, policy: PolicySpec, kv_bits: int | None
) -> Layout:
    """Return the layout of a model's state under a budget."""
    heads = [store.heads for store in cache_spec.stores]  # a store is a layer's keys and values
    # Each form of budget becomes a more general one, and in the end a `Plan`.
    if isinstance(budget, Bytes):
        budget = _slots_in_bytes(cache_spec, budget.count, chunk, policy, kv_bits)
    if isinstance(budget, Ramp):
        chunk = check_fits(budget.mean, chunk, policy)
        budget = _ramp(budget.mean, len(heads), chunk, policy)
    if isinstance(budget, int):
        budget = (budget,) * len(heads)
    if isinstance(budget, tuple):
        if len(budget) != len(heads):
            raise ValueError(
                f"the budget lists {len(budget)} layers, but the model caches keys in {len(heads)}"
            )
        chunk = chunk or policy.default_chunk(sum(budget) // len(budget))
        budget = Plan(tuple((b,) * n for b, n in zip(budget, heads, strict=True)), chunk)
    if (planned := [len(layer) for layer in budget.budgets]) != heads:
        raise ValueError(
            f"the plan is for another model: its layers have {planned} KV heads, not {heads}"
        )
    if chunk not in (None, budget.chunk):
        raise ValueError(f"chunk={chunk} contradicts the plan, which has a chunk of {budget.chunk}")
    check_fits(min(map(min, budget.budgets)), budget.chunk, policy)
    return cache_spec.lay_out(budget.budgets, budget.chunk, policy, kv_bits)


def smallest_share(mean: int, chunk: int, policy: PolicySpec) -> int:
    """Return the fewest slots that a plan gives a head: the mean, less whole chunks."""
    least = max(2 * chunk, policy.smallest_budget(chunk))
    return mean - max(mean - least, 0) // chunk * chunk


def _ramp(mean: int, layers: int, chunk: int, policy: PolicySpec) -> tuple[int, ...]:
    """Return each layer's budget. They rise evenly, and differ from the mean by whole chunks."""
    # How many chunks the first layer lies below the mean, and the last above it.
    reach = min(mean // 2, mean - smallest_share(mean, chunk, policy)) // chunk
    half = (layers - 1) / 2
    return tuple(mean + chunk * round(reach * (i - half) / (half or 1)) for i in range(layers))


def _slots_in_bytes(
    cache_spec: CacheSpec, count: int, chunk: int | None, policy: PolicySpec, kv_bits: int | None
) -> int:
    """Return the most slots for each head with which a sequence's state fits ``count`` bytes."""

    def nbytes(slots: int) -> int:
        budgets = [[slots] * store.heads for store in cache_spec.stores]
        return cache_spec.lay_out(
            budgets, chunk or policy.default_chunk(slots), policy, kv_bits
        ).nbytes

    slots = bisect.bisect_right(range(1, 2**31), count, key=nbytes)
    step = chunk or policy.default_chunk(slots)
    if slots < policy.smallest_budget(step):
        raise ValueError(
            f"a budget of {format_bytes(count)} is too small: it holds {slots} slots a head, "
            f"and the policy {policy.describe()} needs at least {policy.smallest_budget(step)}"
        )
    return slots
