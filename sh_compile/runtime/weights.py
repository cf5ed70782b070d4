"""Tells whether a cache belongs to a model: by its weights, and by what its graph makes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..layout import LogitFingerprint

BALANCED = ", balanced"  # ends the fingerprint of weights that were scaled before they were rounded


def _no_changes() -> int:
    """Count the changes to a model that cannot change."""
    return 0


def _unknown() -> None:
    """Stand for the logit fingerprint of a graph that has none."""


@dataclass(frozen=True)
class Weights:
    """The identity of a model's weights. Each field is a function, since the weights may change."""

    fingerprint: Callable[[], str]  # a hash of the values; slow, so it is computed when needed
    changes: Callable[[], int] = _no_changes  # a number that grows when they are edited
    behaviour: Callable[[], LogitFingerprint | None] = _unknown  # of the graph that reads them

    @classmethod
    def known_as(cls, fingerprint: str, behaviour: LogitFingerprint | None = None) -> Weights:
        """Describe weights that cannot change, such as a folder's, without keeping them."""
        return cls(functools.partial(str, fingerprint), behaviour=lambda: behaviour)

    def __reduce__(self) -> tuple[Callable[..., Weights], tuple[object, ...]]:
        return Weights.known_as, (self.fingerprint(), self.behaviour())

    def match(self, fingerprint: str, behaviour: LogitFingerprint | None) -> bool:
        """Whether a cache's two fingerprints, of weights and of logits, are those of this model.

        Balanced weights also take a cache that was made with the same ones, plainly rounded to as
        many bits. Its keys and values stand for the same original's.
        """
        own = self.fingerprint()
        if own not in (fingerprint, fingerprint + BALANCED):
            return False
        if behaviour is None or (model_behaviour := self.behaviour()) is None:
            return True
        if own != fingerprint:
            model_behaviour = model_behaviour.allowing_for_weight_rounding()
        return model_behaviour.is_like(behaviour)
