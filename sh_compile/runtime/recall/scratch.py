"""Runs the model on a few of a sequence's tokens in a small *scratch* cache, apart from its own.

There the tokens see only each other and the *sinks*: the sequence's first tokens, to which a head
attends when it looks for nothing.
"""

import numpy as np

from ...layout import SINKS
from ..cache import Cache
from ..executor import Executor
from ..sequence import Sequence
from ..storage import KVStorage
from ..tokens import has_id


def new_scratch(executor: Executor, cache: Cache, rows: int, longest: int) -> Cache:
    """Return an empty cache with so many rows, for the sinks and ``longest`` tokens."""
    storage = KVStorage.allocate(executor.layout, cache.device, rows, max_tokens=SINKS + longest)
    return Cache(storage, cache.weights)


def sink_ids(sequence: Sequence) -> np.ndarray:
    """Return the first tokens that have ids. Any tokens become attention sinks at the start."""
    ids = sequence.ids.array
    if sequence.ids.missing:
        ids = np.resize(ids[has_id(ids)], SINKS)
    return ids[:SINKS]


def read_queries(
    executor: Executor, cache: Cache, sequence: Sequence, ids: np.ndarray
) -> np.ndarray:
    """Return the queries [tokens, query heads, width] that the retrieval heads make of some ids."""
    scratch = new_scratch(executor, cache, rows=1, longest=len(ids))
    pending = np.concatenate([sink_ids(sequence), ids])
    queries = []
    with scratch.updating(), executor.runner.running():
        while len(pending):
            room = executor.room(scratch.sequences[0])
            executor.write(scratch, [pending[:room]])
            pending = pending[room:]
            index = scratch.sequences[0].index
            assert index is not None
            queries.append(index.newest_queries)
    return np.concatenate(queries)[-len(ids) :]
