"""The cache that users hold."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

import numpy as np
import psutil
import torch
from torch import Tensor

from ..files import PathLike
from ..report import format_bytes
from . import storage
from .layout import Group, Layout, StateTensor
from .weights import Weights


def hash_tokens(tokens: np.ndarray, start: int = 0) -> int:
    """Extend a running hash. The result does not depend on how the tokens are split."""
    return zlib.crc32(tokens.astype(np.int64).tobytes(), start)


def slots_in_use(tokens: int) -> int:
    """Slots to show a step, in four sizes to an octave, so that empty ones cost little time."""
    grain = max(64, 1 << max(tokens.bit_length() - 3, 0))
    return max(1, math.ceil(tokens / grain)) * grain


class State(dict[str, Tensor]):
    """A cache's tensors by name. No entry is ever replaced, so a runner may stay bound to it."""


class Cache:
    """The state of a batch of sequences. Get one from ``lm.new_cache`` or ``lm(...).cache``.

    All memory is reserved at the start. While the sequences are short, ``_tensors`` are smaller
    views of it, with fewer slots. One thread at a time may use a cache.
    """

    # What transformers' generate asks of a cache.
    is_compileable = False
    is_croppable = False

    def __init__(self, layout: Layout, weights: Weights, rows: int, device: torch.device) -> None:
        _check_memory(rows * layout.nbytes, device)
        self._layout, self._weights, self._device = layout, weights, device
        self._weights_version = weights.changes()
        self._seen = [0] * rows
        self._hashes = [0] * rows
        self._unfinished = False
        self._reserved = 0
        self._tensors = State()
        with torch.inference_mode(False):  # or it could only ever be used in inference mode
            self._memory = {
                t.name: torch.empty(rows * math.prod(t.shape), dtype=t.torch_dtype, device=device)
                for t in layout.tensors
            }
            for t in layout.carried:
                self._tensors[t.name] = self._memory[t.name].view(rows, *t.shape).zero_()
        self._reserve(1)

    @property
    def batch_size(self) -> int:
        return len(self._seen)

    @property
    def seen(self) -> list[int]:
        """The number of real tokens that each row has taken in."""
        return list(self._seen)

    @property
    def nbytes(self) -> int:
        """Every byte of state: keys, values, scales, positions and scores."""
        return sum(memory.nbytes for memory in self._memory.values())

    def positions(self, site: int) -> Tensor:
        """The positions that an attention site holds: [batch, kv_heads, slots], padded with -1."""
        self._check_whole()
        sites = self._layout.sites
        if not isinstance(site, int) or not -len(sites) <= site < len(sites):
            raise ValueError(f"there is no attention site {site!r}: the model has {len(sites)}")
        groups = [g for g in self._layout.groups if g.store == sites[site]]
        shape = (self.batch_size, sum(len(g.heads) for g in groups), max(g.slots for g in groups))
        result = torch.full(shape, -1, device=self._device)
        seen = torch.tensor(self._seen, device=self._device)[:, None, None]
        for group in groups:
            if group.ring:
                held = (seen - group.slots).clamp_min(0) + torch.arange(group.slots).to(seen)
            else:
                held = self._tensors[group.name("positions")].long()
            result[:, group.heads, : held.shape[2]] = torch.where(held < seen, held, -1)
        return result

    def clone(self) -> Cache:
        """An independent copy."""
        return self._select(range(self.batch_size))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for ``lm.load_cache``."""
        self._check_whole()
        saved = storage.Saved(self._seen, self._hashes, self._tensors)
        storage.save(path, saved, self._layout, self._weights.fingerprint())

    def __deepcopy__(self, memo: object) -> Cache:
        return self.clone()

    def __repr__(self) -> str:
        return f"Cache(seen={self._seen}, {format_bytes(self.nbytes)})"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return max(self._seen)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Make row i a copy of row ``beam_idx[i]``, as beam search does."""
        rows = beam_idx.tolist()
        if len(rows) != self.batch_size or not all(0 <= row < len(rows) for row in rows):
            raise ValueError(f"cannot reorder a cache of {self.batch_size} rows by {rows}")
        moved = [i for i, row in enumerate(rows) if row != i]
        sources = [rows[i] for i in moved]
        with self._updating():
            for tensor in self._tensors.values() if moved else ():
                tensor[moved] = tensor[sources]
            self._seen = [self._seen[row] for row in rows]
            self._hashes = [self._hashes[row] for row in rows]

    def crop(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "crop is not supported: evicted tokens cannot be brought back. "
            "Keep a cache.clone() from the point that you want to return to."
        )

    @classmethod
    def _load(cls, path: PathLike, layout: Layout, weights: Weights, device: torch.device) -> Cache:
        saved = storage.load(path, layout, weights.fingerprint())
        cache = cls(layout, weights, len(saved.seen), device)
        cache._reserve(max(saved.seen))
        cache._seen, cache._hashes = saved.seen, saved.hashes
        for name, tensor in saved.tensors.items():
            # The file may show more or fewer free slots than we do.
            mine = cache._tensors[name]
            both = tuple(slice(min(sizes)) for sizes in zip(mine.shape, tensor.shape, strict=True))
            mine[both] = tensor[both].to(device)
        return cache

    def _select(self, rows: Sequence[int]) -> Cache:
        """A new cache whose row i is a copy of ``rows[i]``."""
        self._check_whole()
        other = Cache(self._layout, self._weights, len(rows), self._device)
        other._reserve(self._reserved)
        other._seen = [self._seen[row] for row in rows]
        other._hashes = [self._hashes[row] for row in rows]
        index = torch.tensor(rows, device=self._device)
        for name, tensor in self._tensors.items():
            torch.index_select(tensor, 0, index, out=other._tensors[name])
        return other

    def _reserve(self, tokens: int) -> None:
        """Make the views wide enough for sequences of this many tokens."""
        if tokens <= self._reserved:
            return
        self._reserved = slots_in_use(tokens)
        with torch.inference_mode(False):
            for group in self._layout.groups:
                for t in group.tensors:
                    self._widen(group, t)

    def _widen(self, group: Group, t: StateTensor) -> None:
        slots, old = min(self._reserved, group.slots), self._tensors.get(t.name)
        if old is not None and old.shape[2] == slots:
            return
        old = None if old is None else old.clone()
        shape = (self.batch_size, t.shape[0], slots, *t.shape[2:])
        # Not a view to autograd: a compiler that sees a base tensor would update all of that.
        memory = self._memory[t.name]
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        new = memory.new_empty(0).set_(memory.untyped_storage(), 0, shape, strides).zero_()
        if t.initial == "slot":
            new += torch.arange(slots, device=self._device).to(new.dtype)
        if old is not None:
            new[:, :, : old.shape[2]] = old
        self._tensors = State(self._tensors | {t.name: new})

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Mark the cache as broken unless the block runs to its end."""
        self._check_whole()
        self._unfinished = True
        yield
        self._unfinished = False

    def _check_whole(self) -> None:
        if self._weights.changes() != self._weights_version:
            raise ValueError("the model's weights have changed since this cache was made")
        if self._unfinished:
            raise ValueError(
                "this cache is half-updated: a call that was using it was interrupted, or is still "
                "running in another thread. Start from a new cache, a clone or a saved one."
            )


def _check_memory(wanted: int, device: torch.device) -> None:
    # Untouched pages cost nothing yet, so the system would agree now and kill the process later.
    if device.type == "cpu" and wanted > (total := psutil.virtual_memory().total):
        raise ValueError(
            f"the cache would take {format_bytes(wanted)}, but this machine has "
            f"{format_bytes(total)} of memory: lower the budget or the batch size"
        )
