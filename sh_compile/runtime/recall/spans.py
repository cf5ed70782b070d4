"""Computes the keys and values of spans of a sequence's text again, and puts them in its slots.

    a head's slots:   | leading tokens | span | span | span | the policy's slots | free |

A *span* is a run of evicted tokens, and its *place* is its number in the picture above. The
*leading* tokens are the pinned ones, or else the first few, which are the attention *sinks*.

Spans are prefilled in a small scratch cache, where they see only the sinks and each other. If they
are prefilled against the evicted cache instead, the model does not find them again.
"""

from collections.abc import Mapping

import numpy as np

from ...layout import SINKS, Layout, Role
from ..cache import Cache
from ..executor import Executor
from ..sequence import Features, Sequence
from .reserving import reserve_slots
from .retriever import Spans
from .scratch import new_scratch, sink_ids

# The positions between the spans and the next token. Nearer, they mingle with the newest tokens.
GAP = 384


def load_spans(executor: Executor, cache: Cache, spans_by_row: Mapping[int, Spans]) -> None:
    """Bring new spans back into some rows of a cache. Spans in their other places stay."""
    spans_by_row = {row: spans for row, spans in spans_by_row.items() if spans}
    if not spans_by_row:
        return
    assert executor.layout.recall is not None
    length = executor.layout.recall.span
    sequences = [cache.sequences[row] for row in spans_by_row]
    texts = []
    slots = []
    biases = []
    for sequence, spans in zip(sequences, spans_by_row.values(), strict=True):
        places = np.array(sorted(spans, key=spans.__getitem__))  # in the order of the text
        starts = np.array([spans[place].start for place in places])
        texts.append(sequence.ids.array[starts[:, None] + np.arange(length)].ravel())
        slots.append((sequence.num_leading + length * places[:, None] + np.arange(length)).ravel())
        biases.append(np.array([spans[place].bias for place in places], np.float32).repeat(length))

    with cache.updating(), executor.runner.running():
        scratch = _prefill_apart(executor, cache, sequences, texts)
        for source, (row, spans) in enumerate(spans_by_row.items()):
            sequence = sequences[source]
            by_place = dict(enumerate(sequence.recalled)) | dict(spans)
            reserve_slots(
                executor,
                cache,
                row,
                start=sequence.num_leading + length * len(sequence.recalled),
                count=length * (len(by_place) - len(sequence.recalled)),
            )
            _copy_slots(
                scratch, source, cache, target=row, slots=slots[source], biases=biases[source]
            )
            recalled = tuple(by_place[place] for place in range(len(by_place)))
            cache.update_sequence(row, recalled=recalled)


def span_lifetime(layout: Layout) -> int | None:
    """Return for how many tokens spans stay within every sliding window, if the model has one."""
    slots = layout.recall.slots if layout.recall else 0
    # `_prefill_apart` puts the spans up to an eighth of a window before the next token.
    return min((window - window // 8 - slots for window in _windows(layout)), default=None)


def _windows(layout: Layout) -> list[int]:
    """List the sliding windows of the heads that take spans."""
    groups = (g for g in layout.groups if not g.ring and layout.recalls_into(g.slots))
    windows = (layout.stores[group.store].window for group in groups)
    return [window for window in windows if window is not None]


def _prefill_apart(
    executor: Executor, cache: Cache, sequences: list[Sequence], texts: list[np.ndarray]
) -> Cache:
    """Return a scratch cache with a row for each text, which follows its sequence's sinks.

    A text does not stand at its own positions, which a restart gives to other tokens, but shortly
    before its sequence's next token.
    """
    scratch = new_scratch(executor, cache, len(texts), longest=max(len(text) for text in texts))
    storage = scratch.storage
    gap = min([GAP, *(window // 8 for window in _windows(executor.unsharded))])
    starts = [
        max(sequence.position - gap - len(text), SINKS)
        for sequence, text in zip(sequences, texts, strict=True)
    ]
    sinks = [sink_ids(sequence) for sequence in sequences]

    if any(group.ring for group in executor.unsharded.groups):
        # A sliding window's ring buffer can hold no gap, so the sinks stand just before the text.
        for row, (start, sequence) in enumerate(zip(starts, sequences, strict=True)):
            moved = Sequence(position=start - SINKS, rope_offset=_rope_offset(sequence, start))
            scratch.clear_row(row, moved)
        texts = list(map(np.append, sinks, texts))
    else:
        executor.write(scratch, sinks, _without_index)
        for row, (start, sequence) in enumerate(zip(starts, sequences, strict=True)):
            storage.skip_positions(row, filled=SINKS, gap=start - SINKS)
            scratch.update_sequence(row, position=start, rope_offset=_rope_offset(sequence, start))
    executor.write(scratch, texts, _without_index)
    return scratch


def _without_index(sequence: Sequence, tokens: np.ndarray, features: Features | None) -> Sequence:
    """Extend a scratch row. It is never searched, and to index it would wait for a GPU."""
    return sequence.extended(tokens)


def _rope_offset(sequence: Sequence, start: int) -> int:
    """Return the sequence's rotary offset, raised if it would move ``start`` among the sinks."""
    return max(sequence.rope_offset, SINKS - start)


def _copy_slots(
    scratch: Cache, source: int, cache: Cache, *, target: int, slots: np.ndarray, biases: np.ndarray
) -> None:
    """Copy what follows the sinks in a row of ``scratch`` to these slots of a row of ``cache``.

    The slots get their ``biases`` if the policy keeps any.
    """
    sequence = cache.sequences[target]
    index = cache.device.array(slots)
    bias = cache.device.array(biases)
    for group in cache.layout.groups:
        # In a plan, a head with a large budget may still hold the whole text.
        holds_everything = sequence.num_cached < group.slots and not sequence.skipped
        if group.ring or holds_everything or not cache.layout.recalls_into(group.slots):
            continue
        for tensor in group.tensors:
            computed = scratch.state[tensor.name][source, :, SINKS : SINKS + len(slots)]
            if tensor.role is Role.BIAS:
                computed += bias
            cache.state[tensor.name][target][:, index] = computed
