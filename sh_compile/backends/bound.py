"""Holds what a runner has prepared for one shape of step on one cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torch import Tensor

Bound = TypeVar("Bound")


class Latest(threading.local, Generic[Bound]):
    """Each thread's most recent one. Decoding uses the same for many steps in a row."""

    key: object = None

    def get(
        self, inputs: Iterable[Tensor], state: Iterable[Tensor], bind: Callable[[], Bound]
    ) -> Bound:
        key = [x.shape for x in inputs], [(x.data_ptr(), x.shape) for x in state]
        if key != self.key:
            self.key = None
            self.bound = bind()
            self.key = key
        return self.bound
