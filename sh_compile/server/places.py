"""All of the server's cache memory: one block, reserved at the start, in places of one row.

    | the running batch ->            <- finished conversations | the prompt being read |

A finished conversation stays for its next turn, until the batch needs its place.
"""

from typing import NamedTuple

import numpy as np

from ..runtime import Cache, Engine


class Kept(NamedTuple):
    text: np.ndarray  # all that the row has seen
    cache: Cache


class Places:
    def __init__(self, engine: Engine, rows: int) -> None:
        self.engine = engine
        self.rows = rows
        self._block = engine.new_cache(rows + 1)
        self.kept: dict[int, Kept] = {}  # by place, the oldest first
        self.batch, self.reader = self._block.part(0, rows), self._at(rows)

    @property
    def is_full(self) -> bool:
        return self.batch.batch_size == self.rows

    def texts(self) -> list[np.ndarray]:
        """Of the kept conversations. Any thread may ask."""
        return [kept.text for kept in self.kept.copy().values()]

    def start(self, prompt: np.ndarray, pin: int) -> int:
        """Give the reader the longest kept beginning of a prompt, and return its length."""
        self.reader = self._at(self.rows)
        self.engine.pin(self.reader, [pin])
        # By the ids, and not by a row's hash, which another text could be made to share.
        lengths = {
            place: len(text)
            for place, (text, cache) in self.kept.items()
            if cache.rows[0].pinned == pin and np.array_equal(text, prompt[:-1][: len(text)])
        }
        if lengths:
            best = max(lengths, key=lengths.__getitem__)
            self.reader.copy_rows([0], self.kept.pop(best).cache, [0])
        return self.reader.seen[0]

    def join(self) -> None:
        """Add a copy of the reader's row to the batch."""
        if (place := self.batch.batch_size) in self.kept and self._free() is None:
            del self.kept[next(iter(self.kept))]
        if place in self.kept and (free := self._free()) is not None:
            moved = self._store(free, *self.kept[place])
            self.kept = dict((free, moved) if p == place else (p, k) for p, k in self.kept.items())
        self.batch.resize(place + 1)
        self.batch.copy_rows([place], self.reader, [0])

    def leave(self, row: int, text: np.ndarray | None) -> None:
        """The batch's last row takes this one's place. If its ``text`` is given, it is kept."""
        leaving = None if text is None else Kept(text, self.batch.select_rows([row]))
        if row < (last := self.batch.batch_size - 1):
            self.batch.copy_rows([row], self.batch, [last])
        self.batch.resize(last)
        if leaving is not None and (free := self._free()) is not None:
            self.kept[free] = self._store(free, *leaving)

    def empty_batch(self) -> None:
        """Whatever state it is in."""
        self.batch = self._block.part(0, self.rows)

    def _free(self) -> int | None:
        """The empty place that is furthest from the batch."""
        return max(set(range(self.batch.batch_size, self.rows)) - set(self.kept), default=None)

    def _at(self, place: int) -> Cache:
        cache = self._block.part(place, place + 1)
        cache.resize(1)
        return cache

    def _store(self, place: int, text: np.ndarray, source: Cache) -> Kept:
        kept = Kept(text, self._at(place))
        kept.cache.copy_rows([0], source, [0])
        return kept
