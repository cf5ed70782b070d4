"""The parts of a prompt in which its question may stand, and how likely each token is to be in it.

    | first tokens | ... | end of a message | start of a long one |  ...  | last tokens |

People put a question last, or before some instructions, or before a long text: in the same message,
the system message or an earlier turn. So it is near the prompt's end, or near the edge of a
message. They also set it apart: on a short line, often with a question mark. Each token gets a
*weight* by these signs. The tokens that weigh enough are the *excerpts* that are searched for.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...layout import SINKS
from ..tokens import has_id
from .punctuation import Marks, Punctuation

TAIL = 192  # so many last tokens may hold the question
MARGIN = 48  # as may so many first ones, and so many on each side of the last long message's start
# A question with a question mark is found further from those places.
WIDE_TAIL = 384
WIDE_MARGIN = 144
READ_AT_EDGES = 512  # the middle of a longer message is skipped, so that its length costs no memory
HEADER = 4  # about so many tokens at the start of a message name its role

# A token's weight is 1, and a bonus for each sign. Signs fade over so many tokens, to 1/e.
QUESTION_BONUS = 8  # for leading up to a question mark
QUESTION_WEIGHT = 1 + QUESTION_BONUS  # of a token that is known to be a part of the question
SHORT_LINE_BONUS = 2.5
SHORT_LINE = 40
LINE_START_BONUS = 2.5  # in the tail, where instructions may follow on the question's line
LINE_START = 20
EDGE_BONUS = 1  # for standing near the edge of a message, which needs no punctuation
EDGE = 16
# What is left of a sign for each line break or message between it and the edge, and of the first
# sign for each sentence that ends before the question mark.
PER_LINE_BREAK = 0.6
PER_SENTENCE = 0.4
# Factors for the tokens before the tail. Most questions come last, and one there ends the doubt.
BEFORE_TAIL = 0.85
BEFORE_QUESTION = 0.2
LEAST_SHARE = 1 / 8  # of the largest weight; a token with less is not worth running the model on


class Excerpts(NamedTuple):
    """Some tokens of a prompt."""

    indices: np.ndarray  # ascending
    weights: np.ndarray


class Signs(NamedTuple):
    """What speaks for each token of a prompt, from 0 to 1, and how deep in its message it lies."""

    question: np.ndarray
    short_line: np.ndarray
    line_start: np.ndarray
    edge: np.ndarray
    breaks_before: np.ndarray  # the line breaks since its message's first word
    breaks_after: np.ndarray  # and up to its last word
    later_messages: np.ndarray  # without the reply, which the prompt has only begun
    is_content: np.ndarray  # 0 for the template's own tokens, which ask for nothing


def excerpts_of(
    prompt: np.ndarray, message_ends: tuple[int, ...], punctuation: Punctuation, most: int
) -> Excerpts:
    """Return up to ``most`` tokens of a prompt that have ids, the likeliest if there are more."""
    ends = np.flatnonzero(np.isin(prompt, message_ends))
    # The last long message is the one in which the tail begins.
    long_start = ends[ends < len(prompt) - TAIL].max(initial=-1) + 1
    indices = _within_reach(prompt, long_start)
    from_end = len(prompt) - 1 - indices
    from_start = np.minimum(indices, abs(indices - long_start))
    signs = _signs_at(indices, prompt, ends, punctuation)

    closeness = PER_LINE_BREAK ** (signs.breaks_after + signs.later_messages)
    closeness *= from_end < WIDE_TAIL
    last_question = (closeness * signs.question).max(initial=0)
    late = _weights(signs, closeness, is_near=from_end < TAIL)
    late += LINE_START_BONUS * closeness * signs.line_start * (late > 0)

    closeness = PER_LINE_BREAK ** np.minimum(signs.breaks_before, signs.breaks_after)
    closeness *= from_start < WIDE_MARGIN
    early = _weights(signs, closeness, is_near=from_start < MARGIN)
    early *= BEFORE_TAIL * (1 - (1 - BEFORE_QUESTION) * last_question)

    weights = (np.maximum(early, late) * signs.is_content).astype(np.float32)
    likeliest = np.argsort(weights, kind="stable")[-most:]
    kept = np.sort(likeliest[weights[likeliest] > LEAST_SHARE * weights.max(initial=0)])
    return Excerpts(indices[kept], weights[kept])


def _within_reach(prompt: np.ndarray, long_start: int) -> np.ndarray:
    """Return the indices of all tokens that may be a part of the question, ascending."""
    ranges = [
        np.arange(WIDE_MARGIN),
        np.arange(long_start - WIDE_MARGIN + 1, long_start + WIDE_MARGIN),
        np.arange(len(prompt) - WIDE_TAIL, len(prompt)),
    ]
    indices = np.unique(np.concatenate(ranges))
    indices = indices[(indices >= SINKS) & (indices < len(prompt))]
    return indices[has_id(prompt[indices])]


def _weights(signs: Signs, closeness: np.ndarray, is_near: np.ndarray) -> np.ndarray:
    """Weigh tokens by their signs. Those that are not near count only as a part of a question."""
    question = QUESTION_BONUS * closeness * signs.question
    others = SHORT_LINE_BONUS * closeness * signs.short_line + EDGE_BONUS * signs.edge
    return np.where(is_near | (question > 1), 1 + question + others, 0)


def _signs_at(
    indices: np.ndarray, prompt: np.ndarray, ends: np.ndarray, punctuation: Punctuation
) -> Signs:
    """Return the signs of some tokens. Only the messages that hold any of them are looked at."""
    found = np.zeros((len(Signs._fields), len(indices)))
    for start, stop, later_messages in _contents(len(prompt), ends):
        inside = slice(*np.searchsorted(indices, [start, stop]))
        if len(indices[inside]):
            offsets = np.arange(min(READ_AT_EDGES, stop - start))
            read = np.union1d(start + offsets, stop - 1 - offsets)
            signs = _signs_in(punctuation.marks(prompt[read]), later_messages)
            found[:, inside] = np.array(signs)[:, np.searchsorted(read, indices[inside])]
    return Signs(*found)


def _contents(length: int, ends: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the start and stop of each message's own text, and the number of later messages."""
    starts = [0, *(ends + 1 + HEADER).tolist()]
    stops = [*ends.tolist(), length]
    for number, (start, stop) in enumerate(zip(starts, stops, strict=True)):
        yield start, stop, max(len(ends) - 1 - number, 0)


def _signs_in(marks: Marks, later_messages: int) -> Signs:
    """Return the signs of all tokens of one message."""
    indices = np.arange(len(marks.line_breaks))
    breaks = _sum_before(marks.line_breaks)  # which is the same for all tokens of a line
    line_starts = np.searchsorted(breaks, breaks)
    line_lengths = np.searchsorted(breaks, breaks, side="right") - line_starts
    is_word = marks.line_breaks == 0
    first_line = breaks[is_word].min(initial=breaks[-1])
    last_line = breaks[is_word].max(initial=0)

    question_ends = np.append(np.flatnonzero(marks.ends_question), indices[-1])
    next_end = question_ends[np.searchsorted(question_ends, indices)]
    leads_to_question = marks.ends_question[next_end] & (breaks[next_end] == breaks)
    sentences = _sum_before(marks.ends_sentence)
    return Signs(
        question=leads_to_question * PER_SENTENCE ** (sentences[next_end] - sentences),
        short_line=np.exp(-line_lengths / SHORT_LINE) * is_word,
        line_start=np.exp((line_starts - indices) / LINE_START) * is_word,
        edge=np.exp(-np.minimum(indices, indices[::-1]) / EDGE),
        breaks_before=np.maximum(breaks - first_line, 0),
        breaks_after=np.maximum(last_line - breaks, 0),
        later_messages=np.full(len(indices), later_messages),
        is_content=np.ones(len(indices)),
    )


def _sum_before(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts
