"""Takes slots from the eviction policy, for spans that come back into a full cache.

A *span* is a run of evicted tokens that is prefilled again. Spans lie at the start of a KV head,
after the pinned or sink tokens, and the policy's slots follow in order of age. To make room, the
policy's slots move right, and the policy evicts a *chunk* of them whenever the head is full:

    before      | leading | a b c d e f g . |       one slot is free
    move        | leading | _ a b c d e f g |
    evict       | leading | _ a c e f g . . |       with a chunk of two
    move        | leading | _ _ a c e f g . |       two are reserved, and one is free again

The number of free slots must end as it began, since the schedule counts on it. So only whole chunks
are gained in this way. For the rest, the spans overwrite the oldest of the policy's slots.
"""

from .. import schedule
from ..cache import Cache
from ..device import Array
from ..executor import Executor
from ..runner import Job


def reserve_slots(executor: Executor, cache: Cache, row: int, start: int, count: int) -> None:
    """Clear up to ``count`` slots from ``start`` on, in a row's full heads that take spans."""
    layout = executor.layout
    sequence = cache.sequences[row]
    evictions = count // layout.chunk
    groups = {
        index: group
        for index, group in enumerate(layout.groups)
        if not group.ring
        and layout.recalls_into(group.slots)
        and sequence.num_cached >= group.slots
    }
    if not evictions or not groups:
        return

    arrays = {
        index: [cache.state[tensor.name][row] for tensor in group.tensors]
        for index, group in groups.items()
    }
    # The slots that are free now. A head whose eviction is due has none.
    free = {
        index: schedule.room(sequence.num_cached - 1, group.slots, layout.chunk) - 1
        for index, group in groups.items()
    }
    for eviction in range(evictions):
        jobs = []
        for index, group in groups.items():
            _move_right(cache, arrays[index], start, layout.chunk if eviction else free[index])
            job = Job(
                group=index,
                first=sequence.num_cached == group.slots and not eviction,
                position=sequence.position,
                held=start + free[index] + eviction * layout.chunk,
                arrays=arrays[index],
            )
            jobs.append(job)
        executor.runner.evict(jobs)
    for index in groups:
        _move_right(cache, arrays[index], start, layout.chunk - free[index])


def _move_right(cache: Cache, arrays: list[Array], start: int, distance: int) -> None:
    """Move the slots from ``start`` on, in arrays [heads, slots, ...]. The last ones are free."""
    if distance:
        for array in arrays:
            array[:, start + distance :] = cache.device.array(array[:, start:-distance])
