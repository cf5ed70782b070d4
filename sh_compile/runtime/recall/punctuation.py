"""Which token ids end a line, a sentence or a question. They show where a prompt asks."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...layout.formats.manifest import PUNCTUATION, Manifest
from ..tokens import has_id

# The Latin, full-width, Arabic, Greek and Ethiopic question marks.
QUESTION_MARKS = "?\uff1f\u061f\u037e\u1367"
# The full stops and exclamation marks of Latin, Chinese, Devanagari, Urdu and Ethiopic script.
FULL_STOPS = ".!\u3002\uff01\u0964\u06d4\u1362"
CLOSING_QUOTES = "\"'\u201d\u2019\u00bb\u300d"
SENTENCE_END = re.compile(f"[{QUESTION_MARKS}{FULL_STOPS}]")
# A question in quotation marks is usually asked by someone in the text.
QUESTION_END = re.compile(f"[{QUESTION_MARKS}](?![{CLOSING_QUOTES}])")

# A token's byte holds its number of line breaks, up to the two of a paragraph, and two flags.
LINE_BREAKS = 0b0011
ENDS_SENTENCE = 0b0100
ENDS_QUESTION = 0b1000


class Marks(NamedTuple):
    """The punctuation of a run of tokens. Each array has an entry for each token."""

    line_breaks: np.ndarray
    ends_sentence: np.ndarray
    ends_question: np.ndarray

    @property
    def ends_statement(self) -> np.ndarray:
        """Whether a token ends a sentence or a line."""
        return self.ends_sentence | (self.line_breaks > 0)


class Punctuation:
    """The marks in each token of a vocabulary. None are known for a model without a tokenizer."""

    def __init__(self, table: np.ndarray) -> None:
        """``table`` is uint8 [vocabulary]."""
        self.table = table

    @classmethod
    def of(cls, texts: Iterable[str], vocab_size: int) -> Punctuation:
        """Find the marks in the texts of the first tokens. Any further tokens have none."""
        table = np.zeros(vocab_size, np.uint8)
        for token, text in zip(range(vocab_size), texts, strict=False):
            table[token] = _marks_in(text)
        return cls(table)

    @classmethod
    def read(cls, folder: Path, manifest: Manifest) -> Punctuation:
        if PUNCTUATION not in manifest.files:
            return cls.of([], manifest.report.vocab_size)
        return cls(np.fromfile(folder / PUNCTUATION, np.uint8))

    def save(self, folder: Path) -> None:
        if self.is_known:
            self.table.tofile(folder / PUNCTUATION)

    @property
    def is_known(self) -> bool:
        return bool(self.table.any())

    def marks(self, tokens: np.ndarray) -> Marks:
        found = np.zeros(len(tokens), np.int64)
        found[has_id(tokens)] = self.table[tokens[has_id(tokens)]]
        return Marks(
            line_breaks=found & LINE_BREAKS,
            ends_sentence=found & ENDS_SENTENCE > 0,
            ends_question=found & ENDS_QUESTION > 0,
        )


def _marks_in(text: str) -> int:
    marks = min(text.count("\n"), 2)
    if SENTENCE_END.search(text):
        marks |= ENDS_SENTENCE
    if QUESTION_END.search(text):
        marks |= ENDS_QUESTION
    return marks
