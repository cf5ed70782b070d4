"""Streams replies to the terminal, from one cache, and says what was prefilled and recalled."""

import contextlib
import random
import re
import sys
import textwrap

import numpy as np

from ..generation import FixedBatch, Request, SamplingParams, Scheduler, TokenOutput
from ..loading import LoadedModel
from ..progress import is_speaker, say, stage
from ..runtime import shared_length

# All that a terminal may take for a command, such as escape; tab and newline are left out.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    """One text, which grows by prompts and replies."""

    def __init__(self, model: LoadedModel, params: SamplingParams, *, pin: int, seed: int) -> None:
        """Each reply draws its own seed from ``seed``, so that a retry samples anew."""
        assert model.tokenizer is not None
        self.engine = model.engine
        self.tokenizer = model.tokenizer
        self.cache = self.engine.new_cache(1, [pin])
        self._replies = model.reply_factory
        self._params = params
        self._seeds = random.Random(seed)
        self._has_warned = False
        self._unfed: list[int] = []

    @property
    def ids(self) -> list[int]:
        """The tokens so far: the cache's, and the newest reply's last, which is not fed yet."""
        return self.cache.sequences[0].ids.array.tolist() + self._unfed

    def reply(self, prompt: list[int], *, is_chat: bool = False) -> str:
        """Print and return the reply to a whole history, which may depart from the last one."""
        params = self._params.updated({"seed": self._seeds.getrandbits(64)})
        pin = self.cache.sequences[0].pinned
        scheduler = Scheduler(self.engine, FixedBatch(self.engine, self.cache), self._replies)
        scheduler.add(
            Request(id=0, prompt=np.array(prompt), choices={0: params}, pin=pin, is_chat=is_chat)
        )

        known = shared_length(self.ids, prompt)
        known = min(known, self.cache.seen[0])
        new = max(len(prompt) - known, 1)
        pieces = []
        recalled: set[tuple[int, int]] = set()
        with contextlib.ExitStack() as prefilling:
            show_progress = prefilling.enter_context(stage(f"Prefilling {new} tokens"))
            while scheduler.has_work:
                outputs = [event for event in scheduler.step() if isinstance(event, TokenOutput)]
                if not outputs:
                    show_progress(max(self.cache.seen[0] - known, 0), new)
                    continue
                prefilling.close()
                recalled.update(self.cache.recalled[0])
                self._unfed = [outputs[0].token]
                pieces.append(outputs[0].text)
                _print(outputs[0].text)
        _print("\n")
        self._describe_recall(sorted(recalled))
        return "".join(pieces)

    def _describe_recall(self, spans: list[tuple[int, int]]) -> None:
        ids = self.ids
        for start, stop in spans:
            text = self.tokenizer.decode(ids[start:stop], special=True)
            text = CONTROL_CHARACTERS.sub("\ufffd", text)
            beginning = textwrap.shorten(text, 72, placeholder=" ...")
            say(f"recalled tokens {start} to {stop}: {beginning}")
        has_evicted = any(self.cache.seen[0] > budget for budget in self.engine.budgets)
        if has_evicted and self.engine.recaller is None and not self._has_warned:
            self._has_warned = True
            say(
                "The text is past the budget and recall is off, so facts in it may be lost and "
                "answers made up."
            )


def _print(text: str) -> None:
    if sys.stdout.isatty():  # a model must not be able to drive the terminal
        text = CONTROL_CHARACTERS.sub("\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    if is_speaker():
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
