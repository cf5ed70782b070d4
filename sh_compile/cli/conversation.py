"""One text that grows by prompts and streamed replies, and what is said about it meanwhile."""

import contextlib
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..generation import Tokenizer
from ..progress import is_speaker, say, stage
from ..runtime import Cache, Engine, shared_length

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Show = Callable[[str], None]
Write = Callable[[list[int], Cache, Show], list[int]]  # from a whole history to the reply's ids


def sampling(args: Namespace) -> dict[str, Any]:
    """The arguments, as settings of ``generate``."""
    given = {n: x for n in ("temperature", "top_p") if (x := getattr(args, n)) is not None}
    chosen = (
        {"do_sample": False} if args.temperature == 0 else given and {"do_sample": True, **given}
    )
    return {"max_new_tokens": args.max_new_tokens, **chosen}


class Conversation:
    """A cache, and the tokens that have gone through it."""

    def __init__(self, engine: Engine, write: Write, tokenizer: Tokenizer, pin: int) -> None:
        self.engine = engine
        self.write = write
        self.tokenizer = tokenizer
        self.cache = engine.new_cache(1)
        self.history = list[int]()
        self.recalls = engine.layout.recall is not None
        self.warned = False
        engine.pin(self.cache, [pin])

    def reply(self, history: list[int]) -> str:
        """Stream and return what follows a whole history, which may depart from the last one."""
        start = min(shared_length(self.history, history), self.cache.seen[0])
        if start < self.cache.seen[0] and not self.recalls:
            self.cache.set_rows([0], [self.cache.rows[0].emptied()])
            start = 0
        new = max(len(history) - start, 1)
        recalled = set[tuple[int, int]]()
        with contextlib.ExitStack() as waiting:
            advance = waiting.enter_context(stage(f"Reading {new} tokens"))

            def on_step() -> None:
                if self.cache.seen[0] < len(history):
                    advance(max(self.cache.seen[0] - start, 0), new)
                else:
                    recalled.update(self.cache.recalled[0])

            def show(text: str) -> None:
                waiting.close()
                _print(text)

            with self.cache.after_each_step(on_step):
                ids = self.write(history, self.cache, show)
            show("\n")
        self.history = history + ids
        self._tell(sorted(recalled))
        return self.tokenizer.decode(ids)

    def _tell(self, recalled: list[tuple[int, int]]) -> None:
        for start, stop in recalled:
            text = CONTROLS.sub("\ufffd", self.tokenizer.decode(self.history[start:stop], True))
            beginning = textwrap.shorten(text, 72, placeholder=" ...")
            say(f"recalled tokens {start} to {stop}: {beginning}")
        evicts = any(self.cache.seen[0] > budget for budget in self.engine.budgets)
        if evicts and not (self.recalls or self.warned):
            self.warned = True
            say(
                "The text is past the budget, so facts in it may be lost and answers made up. "
                "--recall brings them back."
            )


def _print(text: str) -> None:
    if sys.stdout.isatty():  # a model must not be able to drive the terminal
        text = CONTROLS.sub("\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    if is_speaker():
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
