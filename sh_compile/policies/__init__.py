"""Eviction policies. A policy scores slots; shared code tallies the votes and evicts."""

from .base import BIAS, Policy, Queries, Slots, Update
from .dropping import H2O, Scissorhands, Window
from .merge import Merge

__all__ = ["BIAS", "H2O", "Merge", "Policy", "Queries", "Scissorhands", "Slots", "Update", "Window"]

BUILT_IN = {"merge": Merge(), "scissorhands": Scissorhands(), "h2o": H2O(), "window": Window()}


def resolve_policy(policy: str | Policy) -> Policy:
    """Return the built-in policy of this name, or the user's own as it is."""
    if isinstance(policy, Policy):
        return policy
    if isinstance(policy, str) and policy in BUILT_IN:
        return BUILT_IN[policy]
    raise ValueError(
        f"unknown policy {policy!r}: give one of {', '.join(BUILT_IN)}, "
        "or an instance of sh_compile.policies.Policy"
    )
