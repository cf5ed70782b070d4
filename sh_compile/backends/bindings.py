"""Remembers what a runner has prepared for a shape of step and a cache's state."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from ..runtime import Array, State

Binding = TypeVar("Binding")


class BindingMemo(threading.local, Generic[Binding]):
    """Keeps each thread's last binding. That is what a runner prepares for a shape of step."""

    shapes: object = None
    state: weakref.ref[State]  # weak, so that a cache that is let go is freed

    def get(self, inputs: Iterable[Array], state: State, bind: Callable[[], Binding]) -> Binding:
        shapes = [x.shape for x in inputs]
        if shapes != self.shapes or self.state() is not state:
            self.shapes = None
            self.binding = bind()
            self.shapes = shapes
            self.state = weakref.ref(state)
        return self.binding
