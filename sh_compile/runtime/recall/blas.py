"""Keeps numpy's matmuls on the calling thread while a search runs.

numpy's BLAS has a pool of threads apart from the model's. After a large matmul they spin for a
while, on the cores that the model's next steps need. Those steps then take several times as long.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


class _SharedLimit:
    """The limit is the whole process's, so the last of several searches to end must lift it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limit = ExitStack()

    @functools.cached_property
    def _pools(self) -> Any:
        from threadpoolctl import ThreadpoolController  # an export without recall runs without it

        return ThreadpoolController().select(threading_layer="pthreads")

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit.enter_context(self._pools.limit(limits=1))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.close()


without_blas_threads = _SharedLimit().held
