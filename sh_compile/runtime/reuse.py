"""What a row of a cache can keep of its text, when ``Engine.prepare`` gives it a prompt.

A row's *pin* is the number of its first tokens that are never evicted. To *rewind* a row is to
shorten its text, by prefilling it again.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .cache import Cache
from .sequence import Sequence
from .tokens import TokenIds, has_id

Rewind = Callable[[Cache, list[int]], None]


def reusable_length(sequence: Sequence, prompt: np.ndarray, recall_point: int) -> int:
    """Return how many of its tokens a sequence can keep on the way to a prompt.

    An empty row would prefill ``recall_point`` of the prompt's tokens before it recalls.
    """
    shared = sequence.shared_length(prompt)
    if shared == sequence.seen < len(prompt):  # the prompt only adds to the sequence
        return shared
    if shared == sequence.seen == recall_point and sequence.last_logits is not None:
        return shared  # the sequence is the prompt, and the logits that follow it are known
    # The last token is run again for its logits. Rewinding needs the ids of all that it keeps.
    length = min(shared, recall_point, len(prompt) - 1)
    return length if has_id(sequence.ids.array[:length]).all() else 0


def fork(cache: Cache, sources: list[int], lengths: list[int], rewind: Rewind) -> Cache:
    """Copy these rows of ``cache``. Each copy will keep its entry of ``lengths``.

    If the copies will have to be rewound, a clone is rewound first. The clone's checkpoint then
    serves all copies, and ``cache`` keeps that checkpoint for the next time.
    """
    shortest = cache.seen
    for source, length in zip(sources, lengths, strict=True):
        shortest[source] = min(shortest[source], length)
    if shortest != cache.seen:
        scout = cache.clone()
        rewind(scout, shortest)
        for row, sequence in enumerate(scout.sequences):
            if sequence.checkpoint is not None:
                cache.update_sequence(row, checkpoint=sequence.checkpoint)
    return cache.select_rows(sources)


def set_pin(cache: Cache, row: int, pin: int, budgets: list[int]) -> None:
    """Change a row's pin. A row that may have evicted tokens already is emptied."""
    sequence = cache.sequences[row]
    if pin == sequence.pinned:
        return
    has_evicted = sequence.seen > min(budgets, default=sequence.seen)
    if has_evicted or sequence.skipped or sequence.recalled:
        cache.clear_row(row, replace(sequence.emptied(), pinned=pin))
    else:
        cache.update_sequence(row, pinned=pin)


def learn_missing_ids(cache: Cache, row: int, prompt: np.ndarray) -> None:
    """A row that was loaded without its ids takes them from a prompt that has the same hash."""
    sequence = cache.sequences[row]
    if sequence.ids.missing and sequence.is_prefix_of(prompt):
        cache.update_sequence(row, ids=TokenIds.of(prompt[: sequence.seen]))
