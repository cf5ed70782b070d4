"""One row's reply, as it grows token by token."""

from typing import Literal

import numpy as np

from .params import SamplingParams
from .sampler import Sampler
from .tokenizer import Tokenizer

Ending = Literal["eos", "stop_string", "length"]


class Text(str):
    """A reply's text, with its token ``ids`` and what it was ``ended_by``."""

    ids: list[int]
    ended_by: Ending | None


class Reply:
    def __init__(
        self,
        prompt: np.ndarray,
        settings: SamplingParams,
        tokenizer: Tokenizer | None,
        vocab_size: int,
    ) -> None:
        if settings.stop_strings and tokenizer is None:
            raise ValueError("stop_strings need a tokenizer, and this folder has none")
        self.prompt = prompt
        self.settings = settings
        self.tokenizer = tokenizer
        self.sampler = Sampler(settings, prompt, vocab_size)
        self.ids = list[int]()
        self.ended_by: Ending | None = None
        self._shown = self._held = ""  # what is held may be the beginning of a stop string
        self._context = self._decoded = 0  # numbers of ids

    @property
    def text(self) -> Text:
        text = Text(self._shown)
        text.ids = self.ids
        text.ended_by = self.ended_by
        return text

    def advance(self, logits: np.ndarray) -> str:
        """Choose the next token, and return the text that has become certain."""
        self.ids.append(token := self.sampler.choose(logits))
        if token in self.settings.eos_token_id:
            self.ended_by = "eos"
        elif len(self.ids) == self.settings.max_new_tokens:
            self.ended_by = "length"
        text = self._held + self._decode()
        stops = self.settings.stop_strings
        if found := [text.index(stop) for stop in stops if stop in text]:
            text = text[: min(found)]
            self.ended_by = "stop_string"
        doubtful = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in stops))
        certain = len(text) if self.ended_by else next(doubtful, len(text))
        self._shown = self._shown + text[:certain]
        self._held = text[certain:]
        return text[:certain]

    def _decode(self) -> str:
        """A token's text may depend on the one before it, and may be only part of a character."""
        if self.tokenizer is None:
            return ""
        known = self.tokenizer.decode(self.ids[self._context : self._decoded])
        new = self.tokenizer.decode(self.ids[self._context :])[len(known) :]
        if not new or (new.endswith("\ufffd") and not self.ended_by):
            return ""
        self._context = self._decoded
        self._decoded = len(self.ids)
        return new
