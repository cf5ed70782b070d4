"""What the runtime asks of a back end: a runner for its graphs, and a device for its state."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors.numpy

from ..layout import OptionalInputs, OptionalIO, StepInputs

Array = Any  # a numpy array or a torch tensor


class State(dict[str, Array]):
    """A cache's arrays by name. No entry is ever replaced, so a runner may stay bound to it."""


class Device:
    """Where the state lives: here in numpy. A subclass keeps it in another library's arrays.

    The runtime itself only indexes and assigns, which numpy and torch do alike.
    """

    name = "cpu"
    library = "numpy"

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def view(self, memory: Array, shape: Sequence[int]) -> Array:
        """The first elements of a flat array, in this shape."""
        return memory[: math.prod(shape)].reshape(shape)

    def part(self, memory: Array, start: int, stop: int) -> Array:
        """Some elements of a flat array, as a flat array in the same memory."""
        return memory[start:stop]

    def array(self, values: Array) -> Array:
        """A copy on this device, of one of its own arrays or of numpy's."""
        return values.copy()

    def to_numpy(self, array: Array) -> np.ndarray:
        return array

    def bytes_of(self, array: Array) -> memoryview:
        return array.data

    def save(self, arrays: dict[str, Array], path: Path, metadata: dict[str, str]) -> None:
        safetensors.numpy.save_file(arrays, path, metadata)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def wait(self) -> None:
        """Return when the library's work is done, so that another may use the memory."""

    def plain_mode(self) -> AbstractContextManager[object]:
        """Set aside the caller's modes, such as autograd and autocast."""
        return nullcontext()

    def one_thread(self) -> AbstractContextManager[object]:
        """Keep the library to the calling thread, and leave the cores to another."""
        return nullcontext()


class Job(NamedTuple):
    """One eviction: of one row of one group, in place."""

    group: int
    first: bool  # at a row's first eviction, all slots are fresh
    position: int  # of the row's next token
    held: int  # so many first slots must stay as they are
    arrays: Sequence[Array]


class Runner(Protocol):
    """A back end. It updates the state in place."""

    longest_step: int
    holds_slots: bool  # whether its evictions heed `Job.held`
    first_tokens: int  # of prompts, which it will still read without waiting for a compiler
    optional_io: OptionalIO

    @property
    def device(self) -> Device: ...

    def step(self, inputs: StepInputs[np.ndarray], state: State) -> Array:
        """Run the step graph. The next step may overwrite the logits."""

    def embeddings_step(
        self, inputs: StepInputs[np.ndarray], state: State, extras: OptionalInputs[Array]
    ) -> Array:
        """The same through the ports."""

    def evict(self, jobs: Sequence[Job]) -> None:
        """Free slots. The jobs are independent of each other."""

    def running(self) -> AbstractContextManager[object]:
        """Entered around a call's steps, and the host's work between them."""
