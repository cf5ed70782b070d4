"""The cache that users hold, and what can be done with its rows."""

from __future__ import annotations

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from ..files import PathLike, atomic_file
from ..layout import Layout, LogitFingerprint, Role, StateTensor
from ..layout.formats.cache import IDS, CacheHeader, StoredRow, read_cache
from ..report import format_bytes
from .backend import Array, Device, State
from .encoder_kv import Stacked
from .row import NO_IDS, Row


def slots_in_use(tokens: int) -> int:
    """Slots to show a step, in four sizes to an octave, so that empty ones cost little time."""
    grain = max(64, 1 << max(tokens.bit_length() - 3, 0))
    return max(1, math.ceil(tokens / grain)) * grain


@dataclass(frozen=True)
class Weights:
    """Ties a cache, and a graph's constants, to the weights that they were made from."""

    fingerprint: Callable[[], str]  # may be slow, so it waits until it is needed
    changes: Callable[[], int] = int  # how many there have been; by default none
    behaviour: Callable[[], LogitFingerprint | None] = lambda: None  # of the graph that reads them

    @classmethod
    def known_as(cls, fingerprint: str, behaviour: LogitFingerprint | None = None) -> Weights:
        """Weights that cannot change, and are not kept."""
        return cls(functools.partial(str, fingerprint), behaviour=lambda: behaviour)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights.known_as, (self.fingerprint(), self.behaviour())

    def are(self, fingerprint: str, behaviour: LogitFingerprint | None) -> bool:
        """Whether they belong to the model that is described so."""
        if fingerprint != self.fingerprint():
            return False
        return behaviour is None or (own := self.behaviour()) is None or own.is_like(behaviour)


class Cache:
    """The state of a batch of sequences. Get one from ``lm.new_cache`` or ``lm(...).cache``.

    All memory is reserved at the start. While the sequences are short, ``state`` has smaller views
    of it, with fewer slots. One thread at a time may use a cache.
    """

    # What transformers' generate asks of a cache.
    is_compileable = False
    is_croppable = False

    def __init__(
        self, layout: Layout, weights: Weights, device: Device, rows: int, longest: int = 2**31
    ) -> None:
        """If no row will take more than ``longest`` tokens, less memory may do."""
        _check_memory(rows * layout.nbytes, device)
        self.layout = layout
        self.weights = weights
        self.device = device
        self._empty_row = Row(ids=NO_IDS if layout.recall else None)
        self.rows = (self._empty_row,) * rows
        self.state = State()
        self.rewind: Callable[[Cache, Sequence[int]], None] | None = None  # an engine's, to go back
        self._weights_version = weights.changes()
        self._unfinished = False
        self._updater = 0
        self._slots_shown = 0
        self._stacked = Stacked()
        self._listeners: list[Callable[[], None]] = []
        with device.plain_mode():
            sizes = {
                t: [rows * math.prod(t.narrowed(slots_in_use(longest)))] for t in layout.tensors
            }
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
        """Every byte of state: keys, values, scales, positions, scores, and what rows keep."""
        own = (x for row in self.rows for x in (row.ids, row.checkpoint, row.source))
        kept = {id(x): x for x in own if x is not None}
        return sum(x.nbytes for x in (*self._memory.values(), *kept.values(), self._stacked))

    @property
    def recalled(self) -> list[list[tuple[int, int]]]:
        """For each row, the (start, stop) in its tokens of the spans that are back, in order."""
        length = self.layout.recall.span if self.layout.recall else 0
        return [_joined(row.recalled, length) for row in self.rows]

    def positions(self, site: int) -> Array:
        """The positions that an attention site holds: [batch, kv_heads, slots], padded with -1."""
        self.check_usable()
        sites = self.layout.sites
        if not isinstance(site, int) or not -len(sites) <= site < len(sites):
            raise ValueError(f"there is no attention site {site!r}: the model has {len(sites)}")
        groups = self.layout.groups_of(sites[site])
        shape = (self.batch_size, sum(len(g.heads) for g in groups), max(g.slots for g in groups))
        result = np.full(shape, -1, np.int64)
        seen, end = np.array([(row.taken, row.position) for row in self.rows]).T[..., None, None]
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
        if any(row.position != row.taken for row in self.rows):
            raise ValueError("a cache whose rows do not start at position 0 cannot be saved")
        if any(row.source for row in self.rows):
            raise ValueError("an encoder-decoder's cache cannot be saved")
        model = self.weights.fingerprint(), self.weights.behaviour()
        hashes = [row.hash for row in self.rows]
        rows = [StoredRow.model_validate(row, from_attributes=True) for row in self.rows]
        header = CacheHeader.of(*model, self.layout, self.seen, hashes, rows)
        arrays = {**self.state}
        if self.layout.recall:
            arrays[IDS] = self.device.array(np.concatenate([row.text for row in self.rows]))
        metadata = header.metadata(lambda name: self.device.bytes_of(arrays[name]))
        with atomic_file(path) as scratch:
            self.device.save(arrays, scratch, metadata)

    @classmethod
    def load(cls, path: PathLike, layout: Layout, weights: Weights, device: Device) -> Cache:
        saved, arrays = read_cache(path, device.library)
        if saved.checksum is not None:
            if saved.checksum != saved.checksum_with(lambda name: device.bytes_of(arrays[name])):
                raise ValueError(f"{path} is damaged: its checksum differs")
        then = saved.layout.load()
        same_model = weights.are(saved.model, saved.behaviour)
        fitting = layout.without_outliers() if then == then.without_outliers() else layout
        if reason := then.mismatch(fitting, same_model):
            raise ValueError(f"{path} was saved with {reason}")
        rows = []
        ends = np.cumsum(saved.seen)
        for seen, end, hashed, row in zip(
            saved.seen, ends, saved.hashes, saved.each_row, strict=True
        ):
            ids = device.to_numpy(arrays[IDS][end - seen : end]).copy() if layout.recall else None
            rows.append(Row(seen, hashed, seen - row.skipped, ids=ids, **dict(row)))
        cache = cls(layout, weights, device, len(rows))

        def contents(name: str) -> Array | None:
            return device.array(arrays[name]) if name in arrays else None

        cache.set_rows(range(len(rows)), rows, contents)
        return cache

    def __deepcopy__(self, memo: object) -> Cache:
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        """For pickle: without its ties to a model. The next one that takes it lets it go back."""
        self.check_usable()
        return vars(self) | {"rewind": None, "_listeners": [], "_weights_version": 0}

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

    def crop(self, tokens: int) -> None:
        """Keep each row's first so many tokens, or if negative remove so many. 0 does nothing."""
        if self.rewind is None:
            raise ValueError(
                "crop needs recall=True: evicted tokens cannot be brought back without their ids. "
                "Or keep a cache.clone() from the point that you want to return to."
            )
        try:
            tokens = operator.index(tokens)
        except TypeError:
            raise ValueError(f"crop takes a number of tokens, not {tokens!r}") from None
        self.rewind(self, [min(tokens, n) if tokens > 0 else max(n + tokens, 0) for n in self.seen])

    # The rest is for the engine and other hosts, and is not part of the public interface.

    def reset_row(self, row: int, position: int = 0) -> None:
        """Forget a sequence. The row's next one starts at ``position``."""
        self.set_rows([row], [replace(self.rows[row].emptied(), position=position, pinned=0)])

    def copy_rows(self, targets: Sequence[int], other: Cache, sources: Sequence[int]) -> None:
        """Make each target a copy of a row of ``other``, which may be this cache."""
        other.check_fits(self.layout, self.weights, self.device)
        rows = [other.rows[source] for source in sources]
        self.set_rows(targets, rows, lambda name: other.state[name][list(sources)])

    def select_rows(self, sources: Sequence[int]) -> Cache:
        """A new cache whose row i is a copy of ``sources[i]``."""
        selected = Cache(self.layout, self.weights, self.device, len(sources))
        selected.copy_rows(range(len(sources)), self, sources)
        selected.rewind = self.rewind
        return selected

    def sources(self) -> Sequence[Array]:
        """Those of the rows, as a wide step takes them."""
        if (own := tuple(row.source for row in self.rows if row.source)) != self._stacked.sources:
            self._stacked = Stacked.of(own, self.device)
        return self._stacked.arrays

    def reserve(self, tokens: int) -> None:
        """Make the views wide enough for sequences of this many tokens."""
        if tokens > self._slots_shown:
            self._show(slots_in_use(tokens))

    def part(self, start: int, stop: int) -> Cache:
        """A cache of no rows yet, which takes over the memory that was reserved for these."""
        part = Cache(self.layout, self.weights, self.device, 0)
        for t in self.layout.tensors:
            size = math.prod(t.shape)
            part._memory[t.name] = self.device.part(self._memory[t.name], start * size, stop * size)
        return part

    def resize(self, rows: int) -> None:
        """Drop the last rows, or add empty ones if the memory has room."""
        added = range(self.batch_size, rows)
        self.rows = self.rows[:rows] + (self._empty_row,) * len(added)
        self.state = State(
            (name, self.device.view(self._memory[name], (rows, *x.shape[1:])))
            for name, x in self.state.items()
        )
        self.set_rows(added, self.rows[added.start :])
        self._show(slots_in_use(max((row.taken for row in self.rows), default=0)))

    def advance(self, rows: Iterable[Row]) -> None:
        """Note what a step has made of the rows."""
        self.rows = tuple(rows)
        for listener in self._listeners:
            listener()

    def note(self, row: int, **fields: Any) -> None:
        """Change what is known of a row."""
        self.rows = (*self.rows[:row], replace(self.rows[row], **fields), *self.rows[row + 1 :])

    def skip_to(self, row: int, position: int) -> None:
        """Leave a gap before a row's next token. It has no rings, and has evicted nothing."""
        taken = self.rows[row].taken
        with self.updating():
            for t in self.layout.tensors:
                if t.role is Role.POSITIONS:
                    self.state[t.name][row, :, taken:] += position - self.rows[row].position
                elif t.role is Role.RESIDUALS:  # they are told apart by their distance
                    self.state[t.name][row] = 0
            self.note(row, position=position)

    @contextmanager
    def after_each_step(self, listener: Callable[[], None]) -> Iterator[None]:
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Mark the cache as broken unless the block runs to its end. Blocks may be nested."""
        self.check_usable()
        outer = self._unfinished, self._updater
        self._unfinished = True
        self._updater = threading.get_ident()
        try:
            with self.device.plain_mode():
                yield
        finally:
            self._updater = 0
        self._unfinished, self._updater = outer

    def check_usable(self) -> None:
        if self.weights.changes() != self._weights_version:
            raise ValueError("the model's weights have changed since this cache was made")
        if self._unfinished and self._updater != threading.get_ident():
            raise ValueError(
                "this cache is half-updated: a call that was using it was interrupted, or is still "
                "running in another thread. Start from a new cache, a clone or a saved one."
            )

    def check_fits(self, layout: Layout, weights: Weights, device: Device) -> None:
        """Raise unless a model with these can go on from this cache."""
        self.check_usable()
        if self.layout is not layout:
            same_model = weights is self.weights or weights.are(
                self.weights.fingerprint(), self.weights.behaviour()
            )
            if reason := self.layout.mismatch(layout, same_model):
                raise ValueError(f"this cache was made with {reason}")
        if (self.device.name, self.device.library) != (device.name, device.library):
            places = (f"on {d.name} in {d.library}" for d in (self.device, device))
            raise ValueError(f"this cache is {', not '.join(places)}")

    def set_rows(
        self,
        targets: Sequence[int],
        rows: Sequence[Row],
        contents: Callable[[str], Array | None] | None = None,
    ) -> None:
        """Put ``rows`` at ``targets``, with the contents of each tensor, or else with none."""
        numbered = list(self.rows)
        for target, row in zip(targets, rows, strict=True):
            numbered[target] = row
        with self.updating():
            self.reserve(max((row.taken for row in rows), default=0))
            for t in self.layout.tensors if rows else ():
                given = None if contents is None else contents(t.name)
                self._fill(t, self.state[t.name], list(targets), rows, given)
            self.rows = tuple(numbered)

    def _show(self, slots: int) -> None:
        self._slots_shown = slots
        state = State(self.state)
        with self.device.plain_mode():
            for t in self.layout.tensors:
                shape = (self.batch_size, *t.narrowed(slots))
                if (old := state.get(t.name)) is None or old.shape != shape:
                    old = None if old is None else self.device.array(old)  # the views overlap
                    state[t.name] = self.device.view(self._memory[t.name], shape)
                    self._fill(t, state[t.name], slice(None), self.rows, old)
                    self.state = state

    def _fill(
        self, t: StateTensor, array: Array, at: Any, rows: Sequence[Row], contents: Array | None
    ) -> None:
        """Give ``array[at]`` the contents, which may have more slots or fewer. Others are free."""
        if contents is None or contents.shape[1:] != array.shape[1:]:
            array[at] = 0
            if t.role is Role.POSITIONS:
                firsts = np.array([row.position - row.taken for row in rows])[:, None, None]
                array[at] = self.device.array((firsts + np.arange(array.shape[2])).astype(t.dtype))
        if contents is not None:
            shared = tuple(map(slice, map(min, array.shape[1:], contents.shape[1:])))
            array[at, *shared] = contents[:, *shared]


def _joined(starts: Sequence[int], length: int) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start in sorted(starts):
        touches = spans and start <= spans[-1][1]
        spans.append((spans.pop()[0] if touches else start, start + length))
    return spans


def _check_memory(wanted: int, device: Device) -> None:
    # Untouched pages cost nothing yet, so the system would agree now and kill the process later.
    if device.name == "cpu" and wanted > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"the cache would take {format_bytes(wanted)}, but this machine has "
            f"{format_bytes(total)} of memory: lower the budget or the batch size"
        )
