"""Keeps Python's memory management from taking much of the tests' time."""

import gc
from collections.abc import Callable


def collect_seldom():
    """Keep later collections from visiting the objects that are alive now, such as all of torch.

    Tracing makes objects by the million, and an export asks for a full collection.
    """
    gc.freeze()
    gc.set_threshold(500_000, 20, 100)


def with_room_for_frames(function: Callable[[], object]):
    """Call a function, with room for all the frames below it in one piece of memory.

    CPython maps 16 kB for frames whenever a call passes the end of the last piece, and unmaps them
    when that call returns. A frame that asks for just over half a megabyte gets a whole one.
    """
    return function()


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**16)
