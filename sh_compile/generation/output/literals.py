"""The fixed texts of a reply's syntax, such as ``<tool_call>\\n{"name": "``, and how they match.

In a *literal*, and in the reply that is parsed, a control token is a single character: its *mark*.
Marks are lone surrogates, which no decoded text holds. So a model that spells ``</think>`` with
ordinary tokens has written text, and has not ended its reasoning.
"""

import functools
import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple

# These two stand for what differs between one call and the next, in a literal that holds it.
CALL_ID = "\ud800"
CALL_INDEX = "\ud801"
FIRST_MARK = 0xD802
MARK = re.compile("[\ud802-\udfff]")
TAG = r"<[^<>\s]{1,40}>|\[[A-Z_/ ]{3,40}\]"  # `</think>` or `[TOOL_CALLS]`, if it is no token
# The parts that a literal is never cut inside: a tag, a word, or any one character.
ATOM = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
UP_TO_FIRST_MARKER = re.compile(rf"[^\ud800-\udfff]*?({MARK.pattern}|{TAG})|[^\ud800\ud801]*")


class MarkedToken(NamedTuple):
    id: int
    text: str
    is_special: bool  # a reply's text leaves it out


@dataclass(frozen=True)
class Marks:
    """The control tokens of one syntax. The first has the mark ``FIRST_MARK``, and so on."""

    tokens: tuple[MarkedToken, ...] = ()

    def of(self, token_id: int) -> str | None:
        """Return a token's mark, if it has one."""
        return self._by_id.get(token_id)

    def token(self, mark: str) -> MarkedToken:
        return self.tokens[ord(mark) - FIRST_MARK]

    def to_text(self, marked: str) -> str:
        """Return a text as a user is to see it: without special tokens, and with the others."""

        def shown(found: re.Match[str]) -> str:
            token = self.token(found[0])
            return "" if token.is_special else token.text

        return MARK.sub(shown, marked)

    @functools.cached_property
    def _by_id(self) -> dict[int, str]:
        numbered = enumerate(self.tokens, FIRST_MARK)
        return {token.id: chr(code) for code, token in numbered}


@functools.lru_cache(maxsize=1024)
def pattern(literal: str) -> re.Pattern[str]:
    """Match a literal with any whitespace before and between its parts, but none after them."""
    wildcards = {CALL_ID: r"[\w.:-]*", CALL_INDEX: r"\d+"}
    atoms = (atom for atom in ATOM.findall(literal) if not atom.isspace())
    return re.compile("".join(r"\s*+" + wildcards.get(atom, re.escape(atom)) for atom in atoms))


def without_spaces(text: str) -> str:
    return "".join(text.split())


def common_start(*literals: str) -> str:
    """Return what all the literals begin with."""
    columns = zip(*map(ATOM.findall, literals), strict=False)
    return "".join(same[0] for same in itertools.takewhile(lambda x: len(set(x)) == 1, columns))


def first_marker(literal: str) -> str:
    """Return the part of a literal that is searched for: up to its first control token or tag."""
    found = UP_TO_FIRST_MARKER.match(literal.strip())
    assert found is not None
    return found[0]


def after(literal: str, text: str) -> str:
    """Return a text without the literal that it begins with, or else as it is."""
    found = pattern(literal).match(text)
    return text[found.end() :] if found else text
