"""Turns a reply's tokens into text as they come."""

from .tokenizer import Tokenizer

REPLACEMENT = "\ufffd"  # what a tokenizer gives for a part of a character


class Detokenizer:
    """Decodes a short window of tokens, since one token's text may depend on those before it.

    A token may also be only a part of a character. Its text then waits for the rest.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._context: list[int] = []  # the tokens that gave the last piece of text
        self._pending: list[int] = []  # those that have given no text yet

    def add(self, token: int, is_last: bool) -> str:
        """Return the text that this token completes, which may be none."""
        self._pending.append(token)
        known = self.tokenizer.decode(self._context)
        text = self.tokenizer.decode(self._context + self._pending)[len(known) :]
        if not text or (text.endswith(REPLACEMENT) and not is_last):
            return ""
        self._context = self._pending
        self._pending = []
        return text
