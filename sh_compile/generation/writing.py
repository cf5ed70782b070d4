"""The loop that writes a batch of replies."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..runtime import Cache, Engine
from .reply import Reply


class Stream(Iterator[Any]):
    """Pieces of text as they are written; for a batch, pairs of a row and a piece."""

    def __init__(self, engine: Engine, cache: Cache, replies: list[Reply], is_batch: bool) -> None:
        self._pieces = _write(engine, cache, replies)
        self._replies = replies
        self._is_batch = is_batch

    def __next__(self) -> Any:
        row, text = next(self._pieces)
        return (row, text) if self._is_batch else text

    @property
    def result(self) -> Any:
        """What ``generate`` would return, as far as it has been written."""
        each = [reply.text if reply.tokenizer else reply.ids for reply in self._replies]
        return each if self._is_batch else each[0]


def _write(engine: Engine, cache: Cache, replies: Sequence[Reply]) -> Iterator[tuple[int, str]]:
    """Yield each row's number and new text, until all have ended."""
    engine.check_prompts(cache, prompts := [reply.prompt for reply in replies])
    engine.begin(cache, prompts)
    coming = [prompt[seen:] for prompt, seen in zip(prompts, cache.seen, strict=True)]
    while True:
        logits = engine.device.to_numpy(engine.next_logits(cache, coming))
        rows = cache.rows
        for row, reply in enumerate(replies):
            if not reply.ended_by and (text := reply.advance(logits[row])):
                yield row, text
        if all(reply.ended_by for reply in replies):
            return
        if cache.rows is not rows:
            raise ValueError("the cache has been used for something else during this stream")
        coming = [np.array([] if r.ended_by else r.ids[-1:], np.int64) for r in replies]
        engine.follow(cache, coming)
