"""Saves a cache's sequences and tensors as a file, and reads them back.

``layout/formats/cache.py`` describes the file. Only a cache with recall saves its ids and index.
"""

import itertools
from collections.abc import Mapping

import numpy as np

from ..files import PathLike, atomic_file
from ..layout import Layout
from ..layout.formats.cache import CACHE_FILE, IDS, INDEX, CacheHeader, StoredRow, read_cache_file
from .device import Array, Device
from .key_index import KeyIndex
from .sequence import Sequence, Span, recall_mismatch
from .storage import KVStorage
from .tokens import NO_ID, TokenIds
from .weights import Weights


def write_cache(
    path: PathLike, storage: KVStorage, sequences: tuple[Sequence, ...], weights: Weights
) -> None:
    """Write a safetensors file, which replaces ``path`` only once it is whole."""
    if any(sequence.position != sequence.num_cached for sequence in sequences):
        raise ValueError("a cache whose rows do not start at position 0 cannot be saved")
    if any(sequence.encoder_kv for sequence in sequences):
        raise ValueError("an encoder-decoder's cache cannot be saved")
    device = storage.device
    spec = storage.layout.index
    indexes = [None if spec is None else sequence.index_for(spec) for sequence in sequences]
    header = CacheHeader.of(
        model=weights.fingerprint(),
        behaviour=weights.behaviour(),
        layout=storage.layout,
        seen=[sequence.seen for sequence in sequences],
        hashes=[sequence.hash for sequence in sequences],
        rows=list(map(_stored_row, sequences, indexes)),
        lacks_ids=any(sequence.ids.missing for sequence in sequences),
    )
    arrays = dict(storage.state)
    if storage.layout.recall:
        arrays[IDS] = device.array(np.concatenate([sequence.ids.array for sequence in sequences]))
    if header.has_index:
        packed = [index.packed.ravel() for index in indexes if index is not None]
        arrays[INDEX] = device.array(np.concatenate(packed))
    metadata = header.metadata(lambda name: device.bytes_of(arrays[name]))
    with atomic_file(path, CACHE_FILE) as scratch:
        device.save(arrays, scratch, metadata)


def read_cache(
    path: PathLike, layout: Layout, weights: Weights, device: Device
) -> tuple[KVStorage, tuple[Sequence, ...]]:
    """Read a file for the model with this layout and these weights, or raise if it is another's."""
    header, arrays = read_cache_file(path, device.library)
    if header.checksum is not None:
        if header.checksum != header.checksum_with(lambda name: device.bytes_of(arrays[name])):
            raise ValueError(f"{path} is damaged: its checksum differs")
    stored_layout = header.layout.load()
    # A file from before keys had outlier channels fits a model that has them, as zeros.
    has_outliers = stored_layout != stored_layout.without_outliers()
    own_layout = layout if has_outliers else layout.without_outliers()
    reason = stored_layout.mismatch(own_layout, weights.match(header.model, header.behaviour))
    sequences = _sequences(header, arrays, device)
    reason = reason or recall_mismatch(sequences, stored_layout, layout)
    if reason is not None:
        raise ValueError(f"{path} was saved with {reason}")

    storage = KVStorage.allocate(layout, device, len(sequences))
    with device.plain_mode():
        storage.reserve(max(sequence.num_cached for sequence in sequences))
        storage.load(arrays)
    return storage, sequences


def _stored_row(sequence: Sequence, index: KeyIndex | None) -> StoredRow:
    biases = tuple(span.bias for span in sequence.recalled)
    return StoredRow(
        pinned=sequence.pinned,
        skipped=sequence.skipped,
        recalled=tuple(span.start for span in sequence.recalled),
        offset=sequence.rope_offset,
        indexed=bool(index),
        biases=biases if any(biases) else (),
    )


def _sequences(
    header: CacheHeader, arrays: Mapping[str, Array], device: Device
) -> tuple[Sequence, ...]:
    all_ids = device.to_numpy(arrays[IDS]) if IDS in arrays else np.full(sum(header.seen), NO_ID)
    each_ids = np.split(all_ids, np.cumsum(header.seen)[:-1])
    return tuple(
        Sequence(
            ids=TokenIds.of(ids),
            hash=hashed,
            position=len(ids) - row.skipped,
            pinned=row.pinned,
            rope_offset=row.offset,
            skipped=row.skipped,
            recalled=tuple(itertools.starmap(Span, row.spans)),
            index=index,
        )
        for ids, hashed, row, index in zip(
            each_ids, header.hashes, header.each_row, _indexes(header, arrays, device), strict=True
        )
    )


def _indexes(
    header: CacheHeader, arrays: Mapping[str, Array], device: Device
) -> list[KeyIndex | None]:
    spec = header.layout.load().index
    if spec is None or not header.has_index:
        return [None] * len(header.seen)
    ends = np.cumsum(header.num_indexed) * spec.token_bytes
    each_packed = np.split(device.to_numpy(arrays[INDEX]), ends[:-1])
    return [KeyIndex.of(spec, packed) if len(packed) else None for packed in each_packed]
