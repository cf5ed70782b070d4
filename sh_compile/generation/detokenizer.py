"""Turns a reply's tokens into text as they come."""

import itertools
from collections.abc import Iterable

from .tokenizer import REPLACEMENT, Tokenizer

LONGEST_CONTEXT = 8  # tokens; enough to hold a whole character


class Detokenizer:
    """Decodes a short window of tokens, since one token's text may depend on those before it.

    A token may also be only a part of a character. Its text then waits for the rest.
    """

    def __init__(self, tokenizer: Tokenizer, preceding: Iterable[int] = ()) -> None:
        """``preceding`` has the tokens of the text that the reply continues, the last one first.

        Without them the reply begins a text, and SentencePiece drops its leading space.
        """
        self.tokenizer = tokenizer
        self._context = self._last_characters(preceding)  # the tokens of the last piece of text
        self._pending: list[int] = []  # those that have given no text yet

    def add(self, token: int, is_last: bool) -> str:
        """Return the text that this token completes, which may be none."""
        if token not in self.tokenizer.special_ids:
            self._pending.append(token)
        known = self.tokenizer.decode(self._context)
        whole = self.tokenizer.decode(self._context + self._pending)
        if whole.endswith(REPLACEMENT) and not is_last:
            return ""
        if whole.startswith(known):
            text = whole[len(known) :]
        else:  # one invalid byte makes SentencePiece replace the valid bytes before it too
            text = self.tokenizer.decode(self._pending)
        if text:
            self._context = self._pending
            self._pending = []
        return text

    def skipped_text(self, token: int) -> str:
        """Return the text of a special token, which a reply leaves out; of any other, nothing."""
        if token not in self.tokenizer.special_ids:
            return ""
        return self.tokenizer.decode([token], special=True)

    def _last_characters(self, preceding: Iterable[int]) -> list[int]:
        """Return the fewest last tokens of a text that decode to whole characters."""
        printed = (int(token) for token in preceding if token not in self.tokenizer.special_ids)
        context: list[int] = []
        for token in itertools.islice(printed, LONGEST_CONTEXT):
            context.insert(0, token)
            if REPLACEMENT not in self.tokenizer.decode(context):
                return context
        # The text is empty, or it ends inside a character, whose bytes must not join the reply's.
        return self.tokenizer.encode("a", special=False) if context else []
