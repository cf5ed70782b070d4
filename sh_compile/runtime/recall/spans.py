"""Makes the keys and values of spans of a row's text again, and puts them into its slots."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...layout import SINKS, Layout
from ..cache import Cache
from ..engine import Engine
from ..row import NO_IDS, Row

Spans = Mapping[int, int]  # the place among a row's spans -> the start of the one to put there

# Positions between the spans and the next token. Nearer, they mingle with the newest tokens.
GAP = 384


def put_back(engine: Engine, cache: Cache, wanted: Mapping[int, Spans]) -> None:
    """``wanted`` has the new spans of some rows. Their other spans stay."""
    if not (wanted := {number: spans for number, spans in wanted.items() if spans}):
        return
    assert engine.layout.recall is not None
    within = np.arange(length := engine.layout.recall.span)
    rows = [cache.rows[number] for number in wanted]
    texts = []
    slots = []
    for row, spans in zip(rows, wanted.values(), strict=True):
        starts, places = np.array(sorted((start, place) for place, start in spans.items())).T
        texts.append(row.text[starts[:, None] + within].ravel())
        slots.append((row.lead + length * places[:, None] + within).ravel())

    with cache.updating(), engine.runner.running():
        scratch = _read_apart(engine, rows, texts, min(cache.batch_size, 2))
        for source, (number, spans) in enumerate(wanted.items()):
            _copy(scratch, source, cache, number, slots[source])
            back = dict(enumerate(rows[source].recalled)) | dict(spans)
            cache.note(number, recalled=tuple(back[place] for place in range(len(back))))


def lifetime(layout: Layout) -> int | None:
    """For how many tokens spans stay within every sliding window, if there is one."""
    slots = layout.recall.slots if layout.recall else 0
    return min((window - window // 8 - slots for window in _windows(layout)), default=None)


def _windows(layout: Layout) -> Iterator[int]:
    taking = (g for g in layout.groups if not g.ring and layout.recalls_into(g.slots))
    return filter(None, (layout.stores[g.store].window for g in taking))


def _read_apart(
    engine: Engine, rows: Sequence[Row], texts: list[np.ndarray], least_rows: int
) -> Cache:
    """A small cache in which each text has seen only itself and its row's first tokens.

    Read against the evicted cache, a span would not be found again. It stands not at its own
    positions, which a restart gives to others, but shortly before the row's next token.
    """
    idle = [NO_IDS] * max(least_rows - len(rows), 0)  # a single row would be compiled apart
    size = len(rows) + len(idle), SINKS + max(map(len, texts))
    scratch = Cache(engine.layout, engine.weights, engine.device, *size)
    whole = engine.unsharded
    gap = min([GAP, *(window // 8 for window in _windows(whole))])
    starts = [max(row.position - gap - len(x), SINKS) for row, x in zip(rows, texts, strict=True)]
    sinks = [row.text[:SINKS] for row in rows]
    if any(group.ring for group in whole.groups):  # a ring can hold no gap, so the sinks move too
        scratch.set_rows(range(len(rows)), [Row(position=start - SINKS) for start in starts])
        texts = list(map(np.append, sinks, texts))
    else:
        engine.pass_over(scratch, sinks + idle)
        for number, start in enumerate(starts):
            scratch.skip_to(number, start)
    engine.pass_over(scratch, texts + idle)
    return scratch


def _copy(scratch: Cache, source: int, cache: Cache, target: int, slots: np.ndarray) -> None:
    row = cache.rows[target]
    index = cache.device.array(slots)
    for group in cache.layout.groups:
        has_all = row.taken < group.slots and not row.skipped  # as a plan's large heads may
        if cache.layout.recalls_into(group.slots) and not (group.ring or has_all):
            for t in group.tensors:
                read = scratch.state[t.name][source, :, SINKS : SINKS + len(slots)]
                cache.state[t.name][target][:, index] = read
