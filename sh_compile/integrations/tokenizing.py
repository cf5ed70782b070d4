"""A tokenizer of transformers, behind our own."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from ..generation import PIECE, Tokenizer


class TransformersTokenizer(Tokenizer):
    def __init__(self, theirs: Any) -> None:
        render = functools.partial(
            theirs.apply_chat_template, tokenize=False, add_generation_prompt=True
        )
        core: Any = theirs.backend_tokenizer if theirs.is_fast else None
        super().__init__(core, render if theirs.chat_template else None)
        self.theirs = theirs
        theirs.encode("a")  # which turns off any truncation and padding that its file asks for

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        as_written = {"clean_up_tokenization_spaces": False} if special else {}
        return self.theirs.decode(ids, skip_special_tokens=not special, **as_written)

    def _pieces(self, text: str, special: bool) -> Iterator[list[int]]:
        if len(text) > PIECE and self.theirs.is_fast:
            return super()._pieces(text, special)
        return iter([self.theirs.encode(text, add_special_tokens=special, verbose=False)])
