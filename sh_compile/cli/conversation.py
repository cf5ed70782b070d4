"""Streams replies to the terminal, from one cache, and says what was prefilled and recalled."""

import json
import random
import re
import sys
import textwrap
from typing import TextIO

import numpy as np

from ..generation import (
    ChatOptions,
    FixedBatch,
    Request,
    SamplingParams,
    Scheduler,
    Text,
    TokenOutput,
    fitting_pin,
)
from ..loading import LoadedModel
from ..progress import is_speaker, say, stage
from ..runtime import shared_length

# All that a terminal may take for a command, such as escape; tab and newline are left out.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    """One text, which grows by prompts and replies."""

    def __init__(self, model: LoadedModel, params: SamplingParams, *, seed: int) -> None:
        """Each reply draws its own seed from ``seed``, so that a retry samples anew."""
        assert model.tokenizer is not None
        self.engine = model.engine
        self.tokenizer = model.tokenizer
        self.cache = self.engine.new_cache(1)
        self._replies = model.reply_factory
        self._params = params
        self._seeds = random.Random(seed)
        self._has_warned = False
        self._unfed: list[int] = []

    @property
    def ids(self) -> list[int]:
        """The tokens so far: the cache's, and the newest reply's last, which is not fed yet."""
        return self.cache.sequences[0].ids.array.tolist() + self._unfed

    def reply(
        self, prompt: list[int], options: ChatOptions, *, system_length: int, is_chat: bool = False
    ) -> Text:
        """Print and return the reply to a whole history, which may depart from the last one.

        The first ``system_length`` tokens are pinned, as far as they fit.
        """
        scheduler = Scheduler(self.engine, FixedBatch(self.engine, self.cache), self._replies)
        scheduler.add(self._request(np.array(prompt), options, system_length, is_chat))

        known = shared_length(self.ids, prompt)
        known = min(known, self.cache.seen[0])
        new = max(len(prompt) - known, 1)
        outputs: list[TokenOutput] = []
        with stage(f"Prefilling {new} tokens") as show_progress:
            while not (outputs := scheduler.step_or_raise()):
                show_progress(max(self.cache.seen[0] - known, 0), new)
        printer = _Printer()
        printer.add(outputs[0])
        while scheduler.has_work:
            for output in scheduler.step_or_raise():
                printer.add(output)
                outputs.append(output)
        printer.finish()
        self._unfed = [outputs[-1].token]
        reply = Text.of(outputs)
        self._describe_recall(reply.recalled)
        return reply

    def _request(
        self, prompt: np.ndarray, options: ChatOptions, system_length: int, is_chat: bool
    ) -> Request:
        params = self._params.updated({"seed": self._seeds.getrandbits(64)})
        return Request(
            id=0,
            prompt=prompt,
            choices={0: params},
            pin=fitting_pin(system_length, self.engine),
            is_chat=is_chat,
            output_format=self._replies.formats.for_request(
                prompt, options, params, is_chat=is_chat
            ),
        )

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


class _Printer:
    """Prints a reply's answer and calls to standard output, and its reasoning to standard error."""

    def __init__(self) -> None:
        self._is_reasoning = False
        self._has_open_line = False
        self._has_calls = False

    def add(self, output: TokenOutput) -> None:
        if output.reasoning:
            _print(output.reasoning, sys.stderr)
            self._is_reasoning = True
        if output.text or output.tool_calls:
            self._end_reasoning()
        if output.text:
            _print(output.text, sys.stdout)
            self._has_open_line = True
        for call in output.tool_calls:
            line = json.dumps({"name": call.name, "arguments": json.loads(call.arguments)})
            _print(f"\n{line}\n" if self._has_open_line else f"{line}\n", sys.stdout)
            self._has_open_line = False
            self._has_calls = True

    def finish(self) -> None:
        self._end_reasoning()
        if self._has_open_line or not self._has_calls:
            _print("\n", sys.stdout)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            _print("\n", sys.stderr)
            self._is_reasoning = False


def _print(text: str, file: TextIO) -> None:
    if file.isatty():  # a model must not be able to drive the terminal
        text = CONTROL_CHARACTERS.sub("\ufffd", text)
    encoding = file.encoding or "utf-8"
    if is_speaker():
        print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)
