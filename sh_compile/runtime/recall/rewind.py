"""Going back in a text. Eviction cannot be undone, so the text is read again up to that point."""

from collections.abc import Sequence

from ..cache import Cache
from ..engine import Engine
from ..row import NO_IDS


def rewind(engine: Engine, cache: Cache, lengths: Sequence[int]) -> None:
    """Make each row that is longer just what reading so many of its tokens would make it.

    Such a row then keeps a checkpoint from half a budget earlier, and next time reads from there.
    """
    going = {number: row for number, row in enumerate(cache.rows) if lengths[number] < row.seen}
    texts = [going[number].text if number in going else NO_IDS for number in range(len(lengths))]
    marks = [max(length - round(engine.unsharded.mean_budget) // 2, 0) for length in lengths]

    def read_up_to(stops: Sequence[int]) -> None:
        engine.read(cache, [text[a:b] for text, a, b in zip(texts, cache.seen, stops, strict=True)])

    with cache.updating():
        for number, row in going.items():
            if row.checkpoint is not None and row.checkpoint.seen[0] <= lengths[number]:
                cache.copy_rows([number], row.checkpoint, [0])
                cache.note(number, checkpoint=row.checkpoint, pinned=row.pinned)
            else:
                cache.set_rows([number], [row.emptied()])
        moving = [number for number in going if marks[number] > cache.seen[number]]
        read_up_to(marks)
        for number in moving:
            cache.note(number, checkpoint=None)  # or the new one would hold on to the old
            cache.note(number, checkpoint=cache.select_rows([number]))
        read_up_to(lengths)
