"""Counts what the CPU asks of the stand-in: copies, waits, launches, captures and allocations."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from . import native

# A copy that is not asynchronous makes the CPU wait too.
WAITS = ("wait", "download", "upload")
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(native.FOLDER), contextlib.__file__)


class Event(NamedTuple):
    kind: str
    op: str
    nbytes: int
    line: str  # the innermost line outside torch that caused it


class Counts:
    """The events of a ``with counted()`` block. Each property is a list, to show in a failure."""

    def __init__(self):
        self.events = []

    def of(self, *kinds):
        return [event for event in self.events if event.kind in kinds]

    @property
    def uploads(self):
        """Copies to the device, whether they block or not."""
        return self.of("upload", "async upload")

    @property
    def waits(self):
        """Each time that the CPU waited for the device, in a blocking copy or otherwise."""
        return self.of(*WAITS)

    @property
    def launches(self):
        """Kernels and copies outside CUDA graphs."""
        return self.of("launch")

    @property
    def captures(self):
        return self.of("capture")

    @property
    def replays(self):
        return self.of("replay")

    @property
    def allocations(self):
        """New device memory, also in a graph's pool while the graph is captured."""
        return self.of("allocation")


waits_so_far = 0
_counting = []
_sync_debug_mode = "default"


@contextlib.contextmanager
def counted():
    """Collect the events of all threads, in a ``Counts``."""
    counts = Counts()
    _counting.append(counts)
    native.library().set_counting(True)
    try:
        yield counts
    finally:
        _counting.remove(counts)
        native.library().set_counting(bool(_counting))


def note(kind, op="", nbytes=0):
    """Count an event, and return whether ``torch.cuda.set_sync_debug_mode`` forbids it."""
    global waits_so_far
    if kind in WAITS:
        waits_so_far += 1
    if _counting:
        event = Event(kind, op, nbytes, _caller())
        for counts in _counting:
            counts.events.append(event)
    return _sync_debug_mode == "error" and kind in WAITS


def set_sync_debug_mode(mode):
    global _sync_debug_mode
    _sync_debug_mode = mode


@native.Listener
def listener(kind, op, nbytes):
    return note(kind.decode(), op.decode(), nbytes)


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
