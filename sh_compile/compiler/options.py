"""The settings of ``transform``, checked."""

from __future__ import annotations

from dataclasses import dataclass

from ..backends.torch.runner import check_backend
from ..errors import check_count
from ..layout import budget as budgets
from ..policies import Policy, resolve_policy


@dataclass(frozen=True)
class CompileOptions:
    budget: budgets.Parsed | None
    policy: Policy
    kv_bits: int | None
    backend: str
    chunk: int | None
    recall: bool | None  # None for wherever the model can
    weight_bits: int | None

    @classmethod
    def checked(
        cls,
        budget: budgets.Budget | None = None,
        policy: str | Policy = "merge",
        kv_bits: int | None = None,
        backend: str = "inductor",
        chunk: int | None = None,
        recall: bool | None = None,
        weight_bits: int | None = None,
    ) -> CompileOptions:
        """Find what is wrong with the settings before time is spent on the model."""
        parsed = None if budget is None else budgets.parse_budget(budget)
        policy = resolve_policy(policy)
        for name, bits in (("kv_bits", kv_bits), ("weight_bits", weight_bits)):
            if bits not in (None, 8, 4) or isinstance(bits, float):
                raise ValueError(f"{name} must be None, 8 or 4, not {bits!r}")
        if chunk is not None:
            check_count("chunk", chunk)
        if isinstance(parsed, int):
            budgets.check_fits(parsed, chunk, policy)
        if not isinstance(recall, bool | None):
            raise ValueError(f"recall must be True, False or None, not {recall!r}")
        check_backend(backend)
        return cls(parsed, policy, kv_bits, backend, chunk, recall, weight_bits)
