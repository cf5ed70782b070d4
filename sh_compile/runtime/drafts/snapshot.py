"""A copy of all that a step will overwrite in one row of a cache, so that it can be taken back.

Most of the cache needs none. A token's key and value go to a *free* slot, which the causal mask
hides again once the row is back at its earlier position. That leaves the state that sums over
tokens, such as the tallies of attention, and the oldest slots of a sliding window's *ring*.
"""

import numpy as np

from ...layout import Role
from ..cache import Cache
from ..device import Array

# In a head that evicts, a step writes these only to free slots, or not at all.
UNHARMED = frozenset({
    Role.KEYS, Role.KEY_SCALES, Role.KEY_OUTLIERS, Role.VALUES, Role.VALUE_SCALES,
    Role.POSITIONS, Role.BIAS, Role.NOTE,
})  # fmt: skip


class Snapshot:
    """Taken before a step that neither evicts in this row nor widens the cache's views."""

    def __init__(self, cache: Cache, row: int, num_tokens: int) -> None:
        self._state = cache.state
        self._saved: list[tuple[str, tuple[object, ...], Array]] = []
        in_rings: dict[str, Array] = {}  # the slots that the step will write, by tensor
        written = cache.sequences[row].num_cached + np.arange(num_tokens)
        for group in cache.layout.groups:
            if group.ring:
                slots = cache.device.array(written % group.slots)
                in_rings |= {tensor.name: slots for tensor in group.tensors}
        for tensor in cache.layout.tensors:
            if tensor.name in in_rings:
                index: tuple[object, ...] = slice(row, row + 1), slice(None), in_rings[tensor.name]
            elif tensor.role in UNHARMED:
                continue
            else:
                index = (row,)
            contents = cache.device.array(self._state[tensor.name][index])
            self._saved.append((tensor.name, index, contents))

    def restore(self) -> None:
        for name, index, contents in self._saved:
            self._state[name][index] = contents
