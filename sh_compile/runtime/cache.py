"""The cache that users hold, and what can be done with its rows."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import psutil

from ..files import PathLike, atomic_file
from ..layout import Layout, Role, StateTensor
from ..layout.formats.cache import CacheHeader, read_cache
from ..report import format_bytes
from .backend import Array, Device, State


def hash_tokens(tokens: np.ndarray, start: int = 0) -> int:
    """Extend a running hash. The result does not depend on how the tokens are split."""
    return zlib.crc32(tokens.astype(np.int64).tobytes(), start)


def slots_in_use(tokens: int) -> int:
    """Slots to show a step, in four sizes to an octave, so that empty ones cost little time."""
    grain = max(64, 1 << max(tokens.bit_length() - 3, 0))
    return max(1, math.ceil(tokens / grain)) * grain


@dataclass(frozen=True)
class Weights:
    """Ties a cache, and a graph's constants, to the weights that they were made from."""

    fingerprint: Callable[[], str]  # may be slow, so it waits until it is needed
    changes: Callable[[], int] = int  # how many there have been; by default none

    @classmethod
    def known_as(cls, fingerprint: str) -> Weights:
        """Weights that cannot change, and are not kept."""
        return cls(functools.partial(str, fingerprint))


@dataclass(frozen=True)
class Row:
    """What the host knows of one sequence."""

    seen: int = 0  # the tokens taken in, which decides slots and evictions
    position: int = 0  # of the next token, as the model will see it
    hash: int = 0  # of the tokens taken in

    def after(self, tokens: np.ndarray) -> Row:
        count = len(tokens)
        return Row(self.seen + count, self.position + count, hash_tokens(tokens, self.hash))


class Cache:
    """The state of a batch of sequences. Get one from ``lm.new_cache`` or ``lm(...).cache``.

    All memory is reserved at the start. While the sequences are short, ``state`` has smaller views
    of it, with fewer slots. One thread at a time may use a cache.
    """

    # What transformers' generate asks of a cache.
    is_compileable = False
    is_croppable = False

    def __init__(self, layout: Layout, weights: Weights, device: Device, rows: int) -> None:
        _check_memory(rows * layout.nbytes, device)
        self.layout, self.weights, self.device = layout, weights, device
        self.rows, self.state = (Row(),) * rows, State()
        self._weights_version = weights.changes()
        self._unfinished = False
        self._slots_shown = 0
        self._listeners: list[Callable[[], None]] = []
        with device.plain_mode():
            sizes = {t: [rows * math.prod(t.shape)] for t in layout.tensors}
            self._memory = {t.name: device.empty(size, t.dtype) for t, size in sizes.items()}
        self.reserve(1)

    @property
    def batch_size(self) -> int:
        return len(self.rows)

    @property
    def seen(self) -> list[int]:
        """The number of real tokens that each row has taken in."""
        return [row.seen for row in self.rows]

    @property
    def nbytes(self) -> int:
        """Every byte of state: keys, values, scales, positions and scores."""
        return sum(memory.nbytes for memory in self._memory.values())

    def positions(self, site: int) -> Array:
        """The positions that an attention site holds: [batch, kv_heads, slots], padded with -1."""
        self.check_usable()
        sites = self.layout.sites
        if not isinstance(site, int) or not -len(sites) <= site < len(sites):
            raise ValueError(f"there is no attention site {site!r}: the model has {len(sites)}")
        groups = self.layout.groups_of(sites[site])
        shape = (self.batch_size, sum(len(g.heads) for g in groups), max(g.slots for g in groups))
        result = np.full(shape, -1, np.int64)
        seen, end = np.array([(row.seen, row.position) for row in self.rows]).T[..., None, None]
        for group in groups:
            if group.ring:
                held = end - np.minimum(seen, group.slots) + np.arange(group.slots)
            else:
                held = self.device.to_numpy(self.state[group[Role.POSITIONS].name])
            result[:, group.heads, : held.shape[2]] = np.where(held < end, held, -1)
        return self.device.array(result)

    def clone(self) -> Cache:
        """An independent copy."""
        return self.select_rows(range(self.batch_size))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for ``lm.load_cache``."""
        self.check_usable()
        if any(row.position != row.seen for row in self.rows):
            raise ValueError("a cache whose rows do not start at position 0 cannot be saved")
        model, hashes = self.weights.fingerprint(), [row.hash for row in self.rows]
        header = CacheHeader.of(model, self.layout, self.seen, hashes)
        metadata = header.metadata(lambda name: self.device.bytes_of(self.state[name]))
        with atomic_file(path) as scratch:
            self.device.save(self.state, scratch, metadata)

    @classmethod
    def load(cls, path: PathLike, layout: Layout, weights: Weights, device: Device) -> Cache:
        saved, arrays = read_cache(path, device.library)
        if saved.checksum is not None:
            if saved.checksum != saved.checksum_with(lambda name: device.bytes_of(arrays[name])):
                raise ValueError(f"{path} is damaged: its checksum differs")
        if reason := saved.layout.load().mismatch(layout, saved.model == weights.fingerprint()):
            raise ValueError(f"{path} was saved with {reason}")
        rows = list(map(Row, saved.seen, saved.seen, saved.hashes))
        cache = cls(layout, weights, device, len(rows))
        cache._set_rows(range(len(rows)), rows, lambda name: device.array(arrays[name]))
        return cache

    def __deepcopy__(self, memo: object) -> Cache:
        return self.clone()

    def __repr__(self) -> str:
        return f"Cache(seen={self.seen}, {format_bytes(self.nbytes)})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return max(self.seen)

    def reorder_cache(self, beam_idx: Array) -> None:
        """Make row i a copy of row ``beam_idx[i]``, as beam search does."""
        rows = beam_idx.tolist()
        if len(rows) != self.batch_size or not all(0 <= row < len(rows) for row in rows):
            raise ValueError(f"cannot reorder a cache of {self.batch_size} rows by {rows}")
        moved = [i for i, row in enumerate(rows) if row != i]
        self.copy_rows(moved, self, [rows[i] for i in moved])

    def crop(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "crop is not supported: evicted tokens cannot be brought back. "
            "Keep a cache.clone() from the point that you want to return to."
        )

    # The rest is for the engine and other hosts, and is not part of the public interface.

    def reset_row(self, row: int, position: int = 0) -> None:
        """Forget a sequence. The row's next one starts at ``position``."""
        self._set_rows([row], [Row(position=position)], None)

    def move_row(self, source: int, target: int) -> None:
        """Put a sequence in another's place, and leave its own row empty."""
        if source != target:
            self.copy_rows([target], self, [source])
            self.reset_row(source)

    def copy_rows(self, targets: Sequence[int], other: Cache, sources: Sequence[int]) -> None:
        """Make each target a copy of a row of ``other``, which may be this cache."""
        other.check_fits(self.layout, self.weights, self.device)
        rows = [other.rows[source] for source in sources]
        self._set_rows(targets, rows, lambda name: other.state[name][list(sources)])

    def select_rows(self, sources: Sequence[int]) -> Cache:
        """A new cache whose row i is a copy of ``sources[i]``."""
        selected = Cache(self.layout, self.weights, self.device, len(sources))
        selected.copy_rows(range(len(sources)), self, sources)
        return selected

    def reserve(self, tokens: int) -> None:
        """Make the views wide enough for sequences of this many tokens."""
        if tokens <= self._slots_shown:
            return
        self._slots_shown, state = slots_in_use(tokens), State(self.state)
        with self.device.plain_mode():
            for t in self.layout.tensors:
                shape = (self.batch_size, *t.narrowed(self._slots_shown))
                if (old := state.get(t.name)) is None or old.shape != shape:
                    old = None if old is None else self.device.array(old)  # the views overlap
                    state[t.name] = self.device.view(self._memory[t.name], shape)
                    self._fill(t, state[t.name], slice(None), self.rows, old)
                    self.state = state

    def advance(self, tokens: Sequence[np.ndarray]) -> None:
        """Note that a step has written these tokens of each row."""
        self.rows = tuple(row.after(ids) for row, ids in zip(self.rows, tokens, strict=True))
        for listener in self._listeners:
            listener()

    @contextmanager
    def after_each_step(self, listener: Callable[[], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Mark the cache as broken unless the block runs to its end."""
        self.check_usable()
        self._unfinished = True
        with self.device.plain_mode():
            yield
        self._unfinished = False

    def check_usable(self) -> None:
        if self.weights.changes() != self._weights_version:
            raise ValueError("the model's weights have changed since this cache was made")
        if self._unfinished:
            raise ValueError(
                "this cache is half-updated: a call that was using it was interrupted, or is still "
                "running in another thread. Start from a new cache, a clone or a saved one."
            )

    def check_fits(self, layout: Layout, weights: Weights, device: Device) -> None:
        """Raise unless a model with these can go on from this cache."""
        self.check_usable()
        if self.layout is not layout:
            same_weights = self.weights.fingerprint() == weights.fingerprint()
            if reason := self.layout.mismatch(layout, same_weights):
                raise ValueError(f"this cache was made with {reason}")
        if (self.device.name, self.device.library) != (device.name, device.library):
            places = (f"on {d.name} in {d.library}" for d in (self.device, device))
            raise ValueError(f"this cache is {', not '.join(places)}")

    def _set_rows(
        self, targets: Sequence[int], rows: Sequence[Row], contents: Callable[[str], Array] | None
    ) -> None:
        numbered = list(self.rows)
        for target, row in zip(targets, rows, strict=True):
            numbered[target] = row
        with self.updating():
            self.reserve(max(row.seen for row in numbered))
            for t in self.layout.tensors if rows else ():
                given = None if contents is None else contents(t.name)
                self._fill(t, self.state[t.name], list(targets), rows, given)
            self.rows = tuple(numbered)

    def _fill(
        self, t: StateTensor, array: Array, at: Any, rows: Sequence[Row], contents: Array | None
    ) -> None:
        """Give ``array[at]`` the contents, which may have more slots or fewer. Others are free."""
        if contents is None or contents.shape[1:] != array.shape[1:]:
            array[at] = 0
            if t.role is Role.POSITIONS:
                firsts = np.array([row.position - row.seen for row in rows])[:, None, None]
                array[at] = self.device.array((firsts + np.arange(array.shape[2])).astype(t.dtype))
        if contents is not None:
            shared = tuple(map(slice, map(min, array.shape[1:], contents.shape[1:])))
            array[at, *shared] = contents[:, *shared]


def _check_memory(wanted: int, device: Device) -> None:
    # Untouched pages cost nothing yet, so the system would agree now and kill the process later.
    if device.name == "cpu" and wanted > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"the cache would take {format_bytes(wanted)}, but this machine has "
            f"{format_bytes(total)} of memory: lower the budget or the batch size"
        )
