"""The cache that users hold: a batch of sequences, and the tensors with their keys and values.

A *slot* holds one token's key and value in a KV head. A *site* is one attention in the model, and a
*group* is those of its heads that have the same number of slots. *Recall* brings *spans* of evicted
text back into the slots.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ..files import PathLike
from ..layout import Layout, Role
from ..report import format_bytes
from . import schedule
from .cache_file import write_cache
from .device import Array, Device
from .encoder_kv import EncoderKVBatch
from .runner import State
from .sequence import Sequence, recall_mismatch
from .storage import KVStorage
from .weights import Weights


class Cache:
    """The KV cache of a batch of sequences. Get one from ``lm.new_cache`` or ``lm(...).cache``.

    All of its slots are reserved at the start. One thread at a time may use it.
    """

    # transformers' generate asks a cache for these.
    is_compileable = False
    is_croppable = False

    is_verifying = False  # while the tensors hold a draft, which may yet be taken back

    def __init__(self, storage: KVStorage, weights: Weights) -> None:
        """Give each row of ``storage``, which must be empty, an empty sequence."""
        self.storage = storage
        self.weights = weights
        self.sequences = (Sequence(),) * storage.rows
        self.encoder_batch = EncoderKVBatch()
        # Cropping needs the model, so the engine that uses this cache provides it.
        self.rewind: Callable[[Cache, list[int]], None] | None = None
        self._weights_version = weights.changes()
        self._is_updating = False
        self._updating_thread: int | None = None

    @property
    def batch_size(self) -> int:
        return len(self.sequences)

    @property
    def seen(self) -> list[int]:
        """The number of real tokens that each row has taken in."""
        return [sequence.seen for sequence in self.sequences]

    @property
    def nbytes(self) -> int:
        """Every byte of state: keys, values, scales, scores, ids, index and checkpoints."""
        sizes = {}  # by identity, since copies of a sequence share these
        for sequence in self.sequences:
            sizes[id(sequence.ids)] = sequence.ids.array.nbytes
            if sequence.index is not None:
                sizes[id(sequence.index)] = sequence.index.nbytes
            if sequence.checkpoint is not None:
                sizes[id(sequence.checkpoint)] = sequence.checkpoint.storage.nbytes
            if sequence.encoder_kv is not None:
                sizes[id(sequence.encoder_kv)] = sequence.encoder_kv.nbytes
        return self.storage.nbytes + self.encoder_batch.nbytes + sum(sizes.values())

    @property
    def recalled(self) -> list[list[tuple[int, int]]]:
        """For each row, the (start, stop) in its tokens of each recalled span, in order."""
        length = self.layout.recall.span if self.layout.recall else 0
        return [sequence.recalled_ranges(length) for sequence in self.sequences]

    @property
    def evicted(self) -> list[int]:
        """For each row, how many more tokens it has taken in than its smallest head now holds.

        A sliding window that fits its budget does not count, since it forgets as the original does.
        """
        return [sequence.seen - self._filled_slots(sequence) for sequence in self.sequences]

    def positions(self, site: int) -> Array:
        """Return the positions in a layer's slots, [batch, kv_heads, slots]. A free slot has -1."""
        self.check_usable()
        sites = self.layout.sites
        if not isinstance(site, int) or not -len(sites) <= site < len(sites):
            raise ValueError(f"there is no attention site {site!r}: the model has {len(sites)}")
        groups = self.layout.groups_of(sites[site])
        heads = sum(len(group.heads) for group in groups)
        slots = max(group.slots for group in groups)
        result = np.full((self.batch_size, heads, slots), -1, np.int64)
        cached = np.array([sequence.num_cached for sequence in self.sequences])[:, None, None]
        end = np.array([sequence.position for sequence in self.sequences])[:, None, None]
        for group in groups:
            if group.ring:  # a sliding window stores no positions: it holds the newest tokens
                held = end - np.minimum(cached, group.slots) + np.arange(group.slots)
            else:
                held = self.device.to_numpy(self.state[group[Role.POSITIONS].name])
            result[:, group.heads, : held.shape[2]] = np.where(held < end, held, -1)
        return self.device.array(result)

    def clone(self) -> Cache:
        """Return an independent copy."""
        return self.select_rows(list(range(self.batch_size)))

    def crop(self, tokens: int) -> None:
        """Keep each row's first so many tokens, or if negative remove so many. 0 does nothing."""
        try:
            tokens = operator.index(tokens)
        except TypeError:
            raise ValueError(f"crop takes a number of tokens, not {tokens!r}") from None
        if self.rewind is None:
            raise ValueError("crop needs the model, and no model has used this unpickled cache yet")
        if tokens > 0:
            self.rewind(self, [min(tokens, seen) for seen in self.seen])
        else:
            self.rewind(self, [max(seen + tokens, 0) for seen in self.seen])

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for ``lm.load_cache``. With recall it holds the whole text."""
        self.check_usable()
        write_cache(path, self.storage, self.sequences, self.weights)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the length of the longest row, as transformers asks for it."""
        return max(self.seen)

    def reorder_cache(self, beam_idx: Array) -> None:
        """Make row i a copy of row ``beam_idx[i]``, as beam search does."""
        sources = beam_idx.tolist()
        if len(sources) != self.batch_size or not all(0 <= row < len(sources) for row in sources):
            raise ValueError(f"cannot reorder a cache of {self.batch_size} rows by {sources}")
        moved = [row for row, source in enumerate(sources) if source != row]
        self.copy_rows(moved, self, [sources[row] for row in moved])

    def __deepcopy__(self, memo: object) -> Cache:
        return self.clone()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the ties to the model, which cannot be pickled."""
        self.check_usable()
        return vars(self) | {"rewind": None, "_weights_version": 0}

    def __repr__(self) -> str:
        return f"Cache(seen={self.seen}, {format_bytes(self.nbytes)})"

    # The rest is for the engine and the scheduler, and is not part of the public interface.

    @property
    def layout(self) -> Layout:
        return self.storage.layout

    @property
    def device(self) -> Device:
        return self.storage.device

    @property
    def state(self) -> State:
        return self.storage.state

    def set_sequence(self, row: int, sequence: Sequence) -> None:
        """Replace what is known of a row, and leave its tensors as they are."""
        self.sequences = (*self.sequences[:row], sequence, *self.sequences[row + 1 :])

    def update_sequence(self, row: int, **fields: object) -> None:
        """Change some fields of a row's ``Sequence``, and leave its tensors as they are."""
        self.set_sequence(row, replace(self.sequences[row], **fields))  # type: ignore[arg-type]

    def clear_row(self, row: int, sequence: Sequence) -> None:
        """Free all slots of a row, and give it a sequence that has no token in the cache."""
        with self.updating():
            self.storage.clear(row, sequence.position)
            self.set_sequence(row, sequence)

    def copy_rows(self, targets: list[int], other: Cache, sources: list[int]) -> None:
        """Make each target row a copy of a source row of ``other``, which may be this cache."""
        other.check_fits(self.layout, self.weights, self.device)
        sequences = [other.sequences[source] for source in sources]
        with self.updating():
            self.storage.reserve(_most_cached(sequences))
            self.storage.copy_rows(targets, other.storage, sources)
            for target, sequence in zip(targets, sequences, strict=True):
                self.set_sequence(target, sequence)

    def select_rows(self, sources: list[int]) -> Cache:
        """Return a new cache whose row i is a copy of row ``sources[i]``."""
        selected = Cache(KVStorage.allocate(self.layout, self.device, len(sources)), self.weights)
        selected.copy_rows(list(range(len(sources))), self, sources)
        selected.rewind = self.rewind
        return selected

    def resize(self, rows: int) -> None:
        """Drop the last rows, or add empty ones. The storage must have memory for them."""
        with self.updating():
            self.storage.resize(rows)
            self.sequences = self.sequences[:rows] + (Sequence(),) * (rows - self.batch_size)
            self.storage.show(_most_cached(self.sequences))

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Mark the cache as broken unless the block runs to its end. Blocks may be nested."""
        self.check_usable()
        was_updating = self._is_updating
        outer_thread = self._updating_thread
        self._is_updating = True
        self._updating_thread = threading.get_ident()
        try:
            with self.device.plain_mode():
                yield
        finally:
            self._updating_thread = None
        self._is_updating = was_updating
        self._updating_thread = outer_thread

    def check_usable(self) -> None:
        """Raise if the model has changed, or if an update of this cache has not finished."""
        if self.weights.changes() != self._weights_version:
            raise ValueError("the model's weights have changed since this cache was made")
        if self.is_verifying:
            raise ValueError("this cache holds drafted tokens: use it once generate has returned")
        if self._is_updating and self._updating_thread != threading.get_ident():
            raise ValueError(
                "this cache is half-updated: a call that was using it was interrupted, or is still "
                "running in another thread. Start from a new cache, a clone or a saved one."
            )

    def check_fits(self, layout: Layout, weights: Weights, device: Device) -> None:
        """Raise unless a model with this layout, weights and device can go on from this cache."""
        self.check_usable()
        if self.layout is not layout:
            same_model = weights is self.weights or weights.match(
                self.weights.fingerprint(), self.weights.behaviour()
            )
            reason = self.layout.mismatch(layout, same_model)
            reason = reason or recall_mismatch(self.sequences, self.layout, layout)
            if reason is not None:
                raise ValueError(f"this cache was made with {reason}")
            # It now belongs to that model, so that the next step need not compare every weight.
            self.weights = weights
            self._weights_version = weights.changes()
        current = self.device
        if (current.name, current.library) != (device.name, device.library):
            raise ValueError(
                f"this cache is on {current.name} in {current.library}, "
                f"not on {device.name} in {device.library}"
            )

    def _filled_slots(self, sequence: Sequence) -> int:
        if not self.layout.budgets or not sequence.num_cached:
            return sequence.num_cached
        newest = sequence.num_cached - 1
        return schedule.next_slot(newest, self.layout.budgets[0], self.layout.chunk) + 1


def _most_cached(sequences: Iterable[Sequence]) -> int:
    return max((sequence.num_cached for sequence in sequences), default=0)
