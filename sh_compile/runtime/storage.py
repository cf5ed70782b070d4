"""The tensors of a KV cache: memory that is reserved once, and views of it for the next step.

A tensor is [batch, heads, slots, ...], where a slot holds one token's key or value. While the
sequences are short, a step is shown fewer slots than the budget, so that empty ones cost little
time. The storage knows nothing of tokens; ``Cache`` pairs each of its rows with a ``Sequence``.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import psutil

from ..layout import Layout, Role, StateTensor
from ..report import format_bytes
from .device import Array, Device
from .runner import State

ANY_LENGTH = 2**31


def slots_to_show(tokens: int) -> int:
    """Round a number of tokens up, so that shapes recur: 64, 128, ... 512, 640, 768, 896, 1024, ...

    The sizes are multiples of 64, with at most four from one power of two to the next.
    """
    grain = max(64, 1 << max(tokens.bit_length() - 3, 0))
    return max(1, math.ceil(tokens / grain)) * grain


class KVStorage:
    """The state tensors of a batch, as ``layout`` describes them for one row."""

    def __init__(self, layout: Layout, device: Device, memory: dict[str, Array]) -> None:
        """Take over flat ``memory`` for each tensor, with no rows in it yet."""
        self.layout = layout
        self.device = device
        self._memory = memory
        self._slots_shown = slots_to_show(0)
        # A free slot already bears the position of the token that will fill it, so the causal mask
        # hides it. For each row, this is the position that slot 0 would have on that count.
        self._first_positions: list[int] = []
        with device.plain_mode():
            self.state = self._views()

    @classmethod
    def allocate(
        cls, layout: Layout, device: Device, rows: int, max_tokens: int = ANY_LENGTH
    ) -> KVStorage:
        """Reserve memory for empty rows, none of which will take more than ``max_tokens``."""
        _check_memory(rows * layout.nbytes, device)
        memory = {}
        with device.plain_mode():
            for tensor in layout.tensors:
                row_size = math.prod(tensor.narrowed(slots_to_show(max_tokens)))
                memory[tensor.name] = device.empty([rows * row_size], tensor.dtype)
            storage = cls(layout, device, memory)
            storage.resize(rows)
        return storage

    @property
    def rows(self) -> int:
        return len(self._first_positions)

    @property
    def nbytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory.values())

    def sub_storage(self, start: int, stop: int) -> KVStorage:
        """Return a storage with no rows yet, in the memory that was reserved for these rows."""
        memory = {}
        with self.device.plain_mode():
            for tensor in self.layout.tensors:
                size = math.prod(tensor.shape)
                whole = self._memory[tensor.name]
                memory[tensor.name] = self.device.slice(whole, start * size, stop * size)
        return KVStorage(self.layout, self.device, memory)

    def resize(self, rows: int) -> None:
        """Drop the last rows, or add empty ones. The memory must have room for them."""
        added = range(self.rows, rows)
        self._first_positions = self._first_positions[:rows] + [0] * len(added)
        self.state = self._views()
        for row in added:
            self.clear(row)

    def reserve(self, tokens: int) -> None:
        """Widen the views, if need be, for rows that hold so many tokens."""
        if tokens > self._slots_shown:
            self.show(tokens)

    def show(self, tokens: int) -> None:
        """Make the views just wide enough for rows that hold so many tokens."""
        if slots_to_show(tokens) == self._slots_shown:
            return
        self._slots_shown = slots_to_show(tokens)
        views = self._views()
        changed = [
            t for t in self.layout.tensors if views[t.name].shape != self.state[t.name].shape
        ]
        if not changed:  # every head shows its whole budget, so runners may stay bound to the state
            return
        positions = self._free_positions(range(self.rows))
        for tensor in changed:
            contents = self.device.array(self.state[tensor.name])  # the views overlap
            _fill(tensor, views[tensor.name], slice(None), contents, positions)
        self.state = views

    def clear(self, row: int, first_position: int = 0) -> None:
        """Free all slots of a row, whose first token will stand at ``first_position``."""
        self._first_positions[row] = first_position
        positions = self._free_positions([row])
        for tensor in self.layout.tensors:
            _fill(tensor, self.state[tensor.name], slice(row, row + 1), None, positions)

    def copy_rows(self, targets: Sequence[int], other: KVStorage, sources: Sequence[int]) -> None:
        """Make each target row a copy of a source row of ``other``, which may be this storage."""
        if not targets:
            return
        first_positions = [other._first_positions[source] for source in sources]
        for target, position in zip(targets, first_positions, strict=True):
            self._first_positions[target] = position
        # The indices go to the device once, and not once for each tensor.
        target_index, source_index = self.device.array(np.array([targets, sources], np.int64))
        positions = self._free_positions(targets)
        for tensor in self.layout.tensors:
            contents = other.state[tensor.name][source_index]
            _fill(tensor, self.state[tensor.name], target_index, contents, positions)

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Fill all rows from a file's tensors. A tensor that the file lacks is zero."""
        positions = self._free_positions(range(self.rows))
        for tensor in self.layout.tensors:
            stored = arrays.get(tensor.name)
            contents = None if stored is None else self.device.array(stored)
            _fill(tensor, self.state[tensor.name], slice(None), contents, positions)

    def skip_positions(self, row: int, filled: int, gap: int) -> None:
        """Leave a gap of positions after a row's ``filled`` slots.

        The row must have evicted nothing, and the layout must have no sliding-window ring.
        """
        self._first_positions[row] += gap
        for tensor in self.layout.tensors:
            if tensor.role is Role.POSITIONS:
                self.state[tensor.name][row, :, filled:] += gap
            elif tensor.role is Role.RESIDUALS:  # they are matched to keys by their distance
                self.state[tensor.name][row] = 0

    def _views(self) -> State:
        state = State()
        for tensor in self.layout.tensors:
            shape = self.rows, *tensor.narrowed(self._slots_shown)
            state[tensor.name] = self.device.view(self._memory[tensor.name], shape)
        return state

    def _free_positions(self, rows: Sequence[int]) -> Array:
        """Return what free slots of these rows hold as their positions: [rows, 1, slots]."""
        first = np.array([self._first_positions[row] for row in rows], np.int32)
        slots = min(self._slots_shown, max(group.slots for group in self.layout.groups))
        return self.device.array(first[:, None, None] + np.arange(slots, dtype=np.int32))


def _fill(
    tensor: StateTensor, array: Array, rows: slice | Array, contents: Array | None, positions: Array
) -> None:
    """Write ``contents``, which may have more slots or fewer, to some rows. Free their other slots.

    ``positions`` is what ``_free_positions`` gives for these rows. None for contents frees all.
    """
    if contents is None or contents.shape[1:] != array.shape[1:]:
        if tensor.role is Role.POSITIONS:
            array[rows] = positions[:, :, : array.shape[2]]
        else:
            array[rows] = 0
    if contents is not None:
        shared = [slice(min(sizes)) for sizes in zip(array.shape, contents.shape, strict=True)][1:]
        array[rows, *shared] = contents[:, *shared]


def _check_memory(wanted: int, device: Device) -> None:
    # Untouched pages cost nothing yet, so the system would agree now and kill the process later.
    if device.name != "cpu":
        return
    total = psutil.virtual_memory().total
    if wanted > total:
        raise ValueError(
            f"the cache would take {format_bytes(wanted)}, but this machine has "
            f"{format_bytes(total)} of memory: lower the budget or the batch size"
        )
