"""Tokenizes a long text in pieces, since a tokenizer takes a hundred bytes for each character.

Each piece is tokenized in a window, with some context on both sides. Two pieces meet where both
windows end a token, so no character is lost or doubled. That is at the end of a word if there is
one: inside a run of spaces or dashes, the tokens depend on where the run began.
"""

import bisect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

PIECE = 2**15  # characters
CONTEXT = 2**10  # characters on each side of a piece
WORD_END = re.compile(r"(?<=\w)\W")  # the first character after a word
CUTS_TRIED = 4  # at the ends of words, and as many elsewhere
SHIFTS_TRIED = 256  # of the next window's start: as many as a run's longest token has characters


class Window(NamedTuple):
    """The tokens of a part of a text."""

    ids: list[int]
    ends: list[int]  # for each token, the index after its last character


Tokenize = Callable[[str], Window]


def encode_in_pieces(text: str, tokenize: Tokenize) -> Iterator[list[int]]:
    """Yield lists of ids that join to those of the whole text."""
    start = 0  # of the window
    done = 0  # the characters whose tokens have been yielded
    size = PIECE
    while True:
        stop = done + size + CONTEXT
        ids, ends = tokenize(text[start:stop])
        first = bisect.bisect_right(ends, done - start) if done else 0
        if stop >= len(text):
            yield ids[first:]
            return
        cuts = [start + end for end in ends[first:] if done < start + end <= done + size]
        seam = _find_seam(text, cuts[::-1], tokenize)
        if seam is None:
            size *= 2
            continue
        yield ids[first : bisect.bisect_right(ends, seam.cut - start)]
        start = seam.next_start
        done = seam.cut
        size = PIECE


class _Seam(NamedTuple):
    cut: int  # where one piece ends and the next begins
    next_start: int  # of the next piece's window


def _find_seam(text: str, cuts: list[int], tokenize: Tokenize) -> _Seam | None:
    """Choose one of the ``cuts``, the ends of this window's tokens, that the next window shares."""
    word_ends = (cut for cut in cuts if WORD_END.match(text, cut))
    for cut in [*itertools.islice(word_ends, CUTS_TRIED), *cuts[:CUTS_TRIED]]:
        for shift in range(SHIFTS_TRIED):
            start = max(cut - CONTEXT - shift, 0)
            if cut - start in tokenize(text[start : cut + CONTEXT]).ends:
                return _Seam(cut, start)
    return None
