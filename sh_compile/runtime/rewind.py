"""Going back in a text. Eviction cannot be undone, so the text is prefilled again to that point.

A sequence that has gone back keeps a checkpoint from a little before that point. Whoever goes back
once, to edit a turn or to ask another question, is likely to do so again.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .cache import Cache
from .sequence import Checkpoint
from .tokens import NO_TOKENS, has_id

Extend = Callable[[Cache, list[np.ndarray]], None]  # adds some tokens to each row


def rewind(cache: Cache, lengths: list[int], extend: Extend, margin: int) -> None:
    """Shorten each row to its entry of ``lengths``, as if only those tokens had been prefilled.

    A row that is no longer stays as it is. A checkpoint is taken ``margin`` tokens before the end.
    """
    texts = [NO_TOKENS] * cache.batch_size
    rows = [row for row, seen in enumerate(cache.seen) if lengths[row] < seen]
    for row in rows:
        texts[row] = cache.sequences[row].ids.array[: lengths[row]]
        if not has_id(texts[row]).all():
            raise ValueError(
                f"row {row} cannot be cropped, since that prefills its text again, and some of its "
                "tokens have no ids: they came as embeddings or images, or from a file that was "
                "saved without recall. Keep a cache.clone() from the point to return to."
            )

    def extend_to(stops: list[int]) -> None:
        pending = zip(texts, cache.seen, stops, strict=True)
        extend(cache, [text[seen:stop] for text, seen, stop in pending])

    marks = [max(length - margin, 0) for length in lengths]
    with cache.updating():
        for row in rows:
            _restore(cache, row, lengths[row])
        needing_checkpoints = [row for row in rows if marks[row] > cache.sequences[row].seen]
        extend_to(marks)
        for row in needing_checkpoints:
            _take_checkpoint(cache, row)
        extend_to(lengths)


def _restore(cache: Cache, row: int, length: int) -> None:
    """Put a row back to its checkpoint if that is no longer than ``length``, or else empty it."""
    sequence = cache.sequences[row]
    checkpoint = sequence.checkpoint
    if checkpoint is None or checkpoint.sequence.seen > length:
        cache.clear_row(row, sequence.emptied())
        return
    cache.storage.reserve(checkpoint.sequence.num_cached)
    cache.storage.copy_rows([row], checkpoint.storage, [0])
    restored = replace(checkpoint.sequence, checkpoint=checkpoint, pinned=sequence.pinned)
    cache.set_sequence(row, restored)


def _take_checkpoint(cache: Cache, row: int) -> None:
    cache.update_sequence(row, checkpoint=None)  # or the new one would keep the old one alive
    copy = cache.select_rows([row])
    cache.update_sequence(row, checkpoint=Checkpoint(copy.sequences[0], copy.storage))
