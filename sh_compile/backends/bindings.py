"""Remembers what a runner has prepared for a cache's state and a shape of step: its *binding*.

The *state* is a cache's arrays, and a *step* is one run of the model on some tokens of each row.
"""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from ..runtime import Array, State

Binding = TypeVar("Binding")

MOST_STATES = 4  # a binding holds buffers, such as those of the logits


class BindingMemo(threading.local, Generic[Binding]):
    """Keeps, for each thread, the last binding of each of the few states that it used last."""

    def __init__(self) -> None:
        # The newest is last. References are weak, so that a cache that is let go is freed.
        self.entries: list[tuple[weakref.ref[State], object, Binding]] = []

    def get(
        self,
        inputs: Iterable[Array],
        state: State,
        bind: Callable[[], Binding],
        reshape: Callable[[Binding], Binding] | None = None,
    ) -> Binding:
        """Return the binding for this state and these inputs' shapes, or make it with ``bind``.

        ``reshape`` makes it sooner, from the state's binding for other shapes.
        """
        shapes = [x.shape for x in inputs]
        own = next((entry for entry in self.entries if entry[0]() is state), None)
        others = [entry for entry in self.entries if entry is not own and entry[0]() is not None]
        self.entries = others[-(MOST_STATES - 1) :]
        if own is not None and own[1] == shapes:
            binding = own[2]
        elif own is not None and reshape is not None:
            binding = reshape(own[2])
        else:
            binding = bind()
        self.entries.append((weakref.ref(state), shapes, binding))
        return binding
