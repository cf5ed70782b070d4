"""One text that grows by prompts and streamed replies, and what is said about it meanwhile."""

import contextlib
import re
import sys
import textwrap
from argparse import Namespace
from typing import Any

import torch
from transformers import TextStreamer

from ..integrations.model import BudgetedModel
from ..integrations.tokenizing import encode_in_pieces
from ..runtime import shared_length
from .display import is_speaker, say, stage

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Conversation:
    """A cache, and the tokens that have gone through it."""

    def __init__(self, lm: BudgetedModel, tokenizer: Any, args: Namespace, pin: int) -> None:
        self.lm, self.tokenizer, self.pin, self.cache = lm, tokenizer, pin, lm.new_cache(pin=pin)
        self.history: list[int] = []
        self.recalls, self.warned = lm.engine.layout.recall is not None, False
        self.options: dict[str, Any] = {"max_new_tokens": args.max_new_tokens}
        if args.temperature == 0:
            self.options["do_sample"] = False
        elif args.temperature is not None or args.top_p is not None:
            given = {"temperature": args.temperature, "top_p": args.top_p}
            self.options |= {"do_sample": True} | {k: v for k, v in given.items() if v is not None}
        if lm.generation_config.pad_token_id is None:
            self.options["pad_token_id"] = tokenizer.eos_token_id

    def encode(self, text: str, special: bool = True) -> list[int]:
        """Refuses a text that is past the model's limit as soon as that shows."""
        ids: list[int] = []
        for piece in encode_in_pieces(self.tokenizer, text, special):
            ids += piece
            self.lm.engine.check_length(len(ids))
        return ids

    def reply(self, history: list[int]) -> str:
        """Stream and return what follows a whole history, which may depart from the last one."""
        start = min(shared_length(self.history, history), self.cache.seen[0])
        if start < self.cache.seen[0] and not self.recalls:
            self.cache, start = self.lm.new_cache(pin=self.pin), 0
        tokens, new = torch.tensor([history], dtype=torch.int64), max(len(history) - start, 1)
        recalled = set[tuple[int, int]]()
        with contextlib.ExitStack() as waiting:
            compiles = "" if self.history or self.lm.graph_module is None else "Compiling, and "
            advance = waiting.enter_context(stage(f"{compiles}reading {new} tokens".capitalize()))

            def on_step() -> None:
                advance(max(self.cache.seen[0] - start, 0), new)
                if self.cache.seen[0] >= len(history):
                    recalled.update(self.cache.recalled[0])
                if self.cache.seen[0] > len(history):  # decoding has been compiled too
                    waiting.close()

            with self.cache.after_each_step(on_step):
                self.history = self.lm.generate(
                    tokens, attention_mask=torch.ones_like(tokens), cache=self.cache, num_beams=1,
                    streamer=_Streamer(self.tokenizer, waiting), **self.options,
                )[0].tolist()  # fmt: skip
        self._tell(sorted(recalled))
        return self.tokenizer.decode(self.history[len(history) :], skip_special_tokens=True)

    def _tell(self, recalled: list[tuple[int, int]]) -> None:
        for start, stop in recalled:
            text = CONTROLS.sub("\ufffd", self.tokenizer.decode(self.history[start:stop]))
            beginning = textwrap.shorten(text, 72, placeholder=" ...")
            say(f"recalled tokens {start} to {stop}: {beginning}")
        evicts = any(self.cache.seen[0] > budget for budget in self.lm.engine.budgets)
        if evicts and not (self.recalls or self.warned):
            self.warned = True
            say(
                "The text is past the budget, so facts in it may be lost and answers made up. "
                "--recall brings them back."
            )


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, waiting: contextlib.ExitStack) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.waiting = waiting

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if is_speaker() and (text or stream_end):
            self.waiting.close()
            if sys.stdout.isatty():  # a model must not be able to drive the terminal
                text = CONTROLS.sub("\ufffd", text)
            encoding = sys.stdout.encoding or "utf-8"
            printable = text.encode(encoding, "replace").decode(encoding)
            print(printable, end="\n" * stream_end, flush=True)
