"""Checks that a text and its pin stay within what a model and its cache can take.

A *pin* is the number of a sequence's first tokens that are never evicted. With *recall*, a sequence
may begin its positions anew at the model's limit, so that its text may have any length.
"""

import sys
import warnings

from ..layout import Layout
from .bounds import Bounds
from .recall import Recaller


class Limits:
    """Refuses what an engine cannot run, and warns of a loss that the user has asked for."""

    def __init__(
        self, layout: Layout, bounds: Bounds, recaller: Recaller | None, *, supports_pins: bool
    ) -> None:
        """In a sharded model, ``layout`` is that of all ranks' heads together."""
        self._layout = layout
        self._bounds = bounds
        self._recaller = recaller
        self._supports_pins = supports_pins
        self._has_warned_of_length = False

    def check_pins(self, pins: list[int]) -> None:
        if not any(pins):
            return
        most = self._layout.most_pinned
        if max(pins) > most:
            raise ValueError(
                f"cannot pin {max(pins)} tokens: this model can spare {most} slots for them. Pin "
                "fewer, or raise the budget."
            )
        if not self._supports_pins:
            raise ValueError("this folder was exported by a release without pins: export it again")
        if not self._layout.budgets:
            warnings.warn(
                "every layer of this model has a sliding window, which will pass the pinned tokens",
                stacklevel=2,
            )
        elif self._recaller is not None and max(pins) > self._recaller.most_pinned:
            warnings.warn(
                f"a pin of over {self._recaller.most_pinned} tokens takes room from recall, so "
                "less evicted text can come back, or none. Pin fewer, or raise the budget.",
                stacklevel=2,
            )

    def check_length(self, tokens: int) -> None:
        """Raise if a text of so many token ids is too long. With recall, none is."""
        if self._recaller is None:
            self._bounds.check(tokens)

    def room(self, position: int) -> int:
        """Return how many tokens may follow a position before an error or a warning is due."""
        limit = self._bounds.limit
        room = sys.maxsize if limit is None else limit.tokens - position
        trained = self._bounds.context_length
        if trained is None or (position > trained and self._has_warned_of_length):
            return room
        return min(room, trained - position)

    def check_positions(self, count: int) -> None:
        """Raise if the model lacks so many positions, and warn once past the trained length."""
        self._bounds.check(count)
        trained = self._bounds.context_length
        if trained is not None and count > trained and not self._has_warned_of_length:
            self._has_warned_of_length = True
            warnings.warn(
                f"the sequence is longer than the {trained} positions that the model was trained "
                "for; quality may fall",
                stacklevel=2,
            )
