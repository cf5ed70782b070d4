"""An immutable array that is cheap to extend and to copy."""

from __future__ import annotations

import threading

import numpy as np


class _Buffer:
    """Memory that several ``AppendOnly`` arrays share. Its first ``used`` rows never change."""

    def __init__(self, rows: np.ndarray, capacity: int) -> None:
        self.array = np.empty((capacity, *rows.shape[1:]), rows.dtype)
        self.array[: len(rows)] = rows
        self.used = len(rows)
        self.lock = threading.Lock()  # copies of one cache may go on in different threads

    def try_append(self, length: int, rows: np.ndarray) -> bool:
        """Write ``rows`` after the first ``length`` rows, if that place is still free."""
        with self.lock:
            if length != self.used or length + len(rows) > len(self.array):
                return False
            self.used += len(rows)
        self.array[length : length + len(rows)] = rows
        return True


class AppendOnly:
    """An array that grows along its first axis. Only the new rows cost time, amortized."""

    def __init__(self, buffer: _Buffer, length: int) -> None:
        self._buffer = buffer
        self._length = length

    @classmethod
    def of(cls, rows: np.ndarray) -> AppendOnly:
        return cls(_Buffer(rows, len(rows)), len(rows))

    @property
    def array(self) -> np.ndarray:
        """The rows so far. It is a view, and must not be written to."""
        return self._buffer.array[: self._length]

    def extended(self, rows: np.ndarray) -> AppendOnly:
        """Return a longer array. This one stays as it is."""
        length = self._length + len(rows)
        if self._buffer.try_append(self._length, rows):
            return AppendOnly(self._buffer, length)
        joined = np.concatenate([self.array, rows], dtype=self.array.dtype)
        return AppendOnly(_Buffer(joined, capacity=length + length // 8 + 64), length)

    def __len__(self) -> int:
        return self._length
