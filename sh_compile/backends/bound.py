"""Holds what a runner has prepared for one shape of step on one cache."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torch import Tensor

from ..cache.state import State

Bound = TypeVar("Bound")


class Latest(threading.local, Generic[Bound]):
    """Each thread's most recent one. Decoding uses the same for many steps in a row."""

    shapes: object = None
    state: weakref.ref[State]  # weak, so that a cache that is let go is freed

    def get(self, inputs: Iterable[Tensor], state: State, bind: Callable[[], Bound]) -> Bound:
        shapes = [x.shape for x in inputs]
        if shapes != self.shapes or self.state() is not state:
            self.shapes = None
            self.bound = bind()
            self.shapes, self.state = shapes, weakref.ref(state)
        return self.bound
