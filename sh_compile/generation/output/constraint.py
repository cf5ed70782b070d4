"""Holds a reply to a grammar, by barring every token that would leave it. llguidance does the work.

llguidance is imported only when a request has a grammar, so all else runs without it.
"""

import functools
import math
import re
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...runtime import Array, Device
from ..tokenizer import Tokenizer

LONGEST_GRAMMAR = 2**18  # characters, nearly all of them a request's schemas
KEPT_GRAMMARS = 16
LONGEST_REASON = 300  # characters of llguidance's message, which may quote a whole grammar
GRAMMAR_PLACE = re.compile(r"^at \d+\(\d+\): ")  # a line and column that the user never sees
SPECIAL = b"\xff"  # llguidance's prefix for a token that no text in a grammar matches


class ConstraintError(ValueError):
    """A reply cannot go on within its grammar. That is the request's fault, not the model's."""


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest few. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        import llguidance

        self._vocabulary = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocab_size))
        )
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        self._compiled = functools.lru_cache(KEPT_GRAMMARS)(self._compile)
        self._lock = threading.Lock()

    def new_matcher(self, grammar: str) -> Any:
        """Return an ``LLMatcher`` at a reply's start, or raise a ``ValueError``."""
        if len(grammar) > LONGEST_GRAMMAR:
            raise ValueError(f"it is too large: over {LONGEST_GRAMMAR} characters of grammar")
        matcher = self._compiled(grammar)
        with self._lock:
            return matcher.deep_copy()

    def _compile(self, grammar: str) -> Any:
        import llguidance

        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # some grammars prove too costly only here
        if matcher.is_error():
            raise ValueError(_reason(matcher))
        if warnings := matcher.get_grammar_warnings():  # a part of a schema would be ignored
            raise ValueError(warnings[0][:LONGEST_REASON])
        return matcher


class Constraint:
    """A logits processor for one reply. The reply may end only where its grammar is complete."""

    def __init__(self, matcher: Any, end_ids: Iterable[int], device: Device) -> None:
        self._matcher = matcher
        self._end_ids = frozenset(end_ids)
        self._device = device

    def process(self, scores: Array) -> None:
        vocab_size = len(scores)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        allowed[[id_ for id_ in self._end_ids if id_ < vocab_size]] = self._matcher.is_accepting()
        if self._matcher.is_error():
            allowed[:] = False
        scores[...] = self._device.xp.where(self._device.array(allowed), scores, -math.inf)

    def accept(self, token: int) -> None:
        if token not in self._end_ids:
            self._matcher.consume_token(token)

    def why_stuck(self) -> str:
        """Say why no token could be chosen."""
        if self._matcher.is_error():
            return f"the schema cannot be enforced any further: {_reason(self._matcher)}"
        return "the request's other settings bar every token that the schema allows"


class _Vocabulary:
    """Our tokenizer in the shape that ``llguidance.TokenizerWrapper`` takes.

    Its end token is one past the model's vocabulary, since each reply has end tokens of its own.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = vocab_size
        self.tokens: list[bytes] = []
        self.special_token_ids: list[int] = []
        for id_ in range(vocab_size + 1):
            is_text = id_ < vocab_size and id_ not in tokenizer.controls.ids
            is_text = is_text and id_ not in tokenizer.special_ids
            utf8 = tokenizer.token_bytes(id_) if is_text else None
            if not utf8 or utf8.startswith(SPECIAL):
                utf8 = SPECIAL + f"<{id_}>".encode()
                self.special_token_ids.append(id_)
            self.tokens.append(utf8)
        self._byte_ids = {utf8[0]: id_ for id_, utf8 in enumerate(self.tokens) if len(utf8) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokenize text that a grammar forces, as the model would write it in mid-reply."""
        utf8 = text.encode()
        for ids in self._tokenizer.encode_continuation(text):
            known = (self.tokens[id_] for id_ in ids if id_ < len(self.tokens))
            if b"".join(known) == utf8:
                return ids
        return [self._byte_ids[byte] for byte in utf8 if byte in self._byte_ids]


def _reason(matcher: Any) -> str:
    first_line = matcher.get_error().strip().partition("\n")[0]
    return GRAMMAR_PLACE.sub("", first_line)[:LONGEST_REASON]
