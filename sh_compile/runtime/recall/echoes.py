"""Finds *echoes*: earlier requests that the question repeats, with other particulars.

    an earlier turn     Which number do I dial to speak to | Anna Alder  | ?
    the question        Which number do I dial to speak to | Boris Birch | ?
                        frame                                particulars   frame

An earlier turn or a worked example matches such a question far better than its answer does. If it
comes back, the reply repeats the earlier reply. So the *frame*, which the two share, has no vote
for the echo and weighs little elsewhere. The *particulars* say what is asked this time.

An echo must go on as the prompt does, up to the reply: with the end of a message, or a cue such as
"Answer:". Any other like sentence may be the evidence for a claim, or lead to it in a transcript.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..tokens import occurrences
from .excerpts import Excerpts
from .punctuation import Punctuation

OPENING = 2  # an echo begins with at least so many of the sentence's tokens
LEAST_FRAME = 5  # and shares so many in all, and half of the sentence
LONGEST_PARTICULARS = 16
COMMON = 1 / 100  # particulars that make up more of the text are a word such as "the"
LEAST_SHARE = 0.3  # of the largest weight; a sentence that weighs less is not the question
FRAME_SHARE = 0.3  # what is left of a frame's weights
PARTICULARS_WEIGHT = 12  # as much as a question on a short line of its own has


class Echoes(NamedTuple):
    """What a search must know of the question's echoes."""

    is_frame: np.ndarray  # for each asking token
    is_particular: np.ndarray  # likewise
    is_echo: np.ndarray  # for each token of the text

    def weighted(self, asking: Excerpts) -> np.ndarray:
        """Return the asking tokens' weights, moved from the frames to the particulars.

        An echo that is among those tokens gets none, since it has had its reply.
        """
        weights = np.where(self.is_frame, FRAME_SHARE * asking.weights, asking.weights)
        weights[self.is_particular] = np.maximum(weights[self.is_particular], PARTICULARS_WEIGHT)
        weights[np.isin(asking.indices, np.flatnonzero(self.is_echo))] = 0
        return weights

    def muted(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Return [asking tokens, spans]: whether a token has no vote for the span at a start."""
        holds_echo = self.is_echo[starts[:, None] + np.arange(length)].any(1)
        return self.is_frame[:, None] & holds_echo


class Resemblance(NamedTuple):
    """A sentence of the prompt, and the earlier ones that differ from it only in one stretch."""

    ranks: np.ndarray  # of its tokens among the asking ones
    particulars: np.ndarray  # the ranks in that stretch
    starts: np.ndarray  # of the earlier sentences, in the text
    stops: np.ndarray


def echoes_of(
    prompt: np.ndarray,
    asking: Excerpts,
    *,
    end: int,
    punctuation: Punctuation,
    message_ends: tuple[int, ...],
) -> Echoes:
    """Look for echoes of the asking tokens' sentences, among a prompt's first ``end`` tokens."""
    count = len(asking.indices)
    echoes = Echoes(np.zeros(count, bool), np.zeros(count, bool), np.zeros(end, bool))
    resemblances = []
    for ranks in _likely_sentences(prompt, asking, punctuation):
        earlier_text = prompt[: min(asking.indices[ranks[0]], end)]
        if resemblance := _resemblance(ranks, prompt[asking.indices[ranks]], earlier_text):
            resemblances.append(resemblance)

    def was_answered(resemblance: Resemblance) -> bool:
        """Whether an earlier sentence led up to a reply, as this one does now."""
        rest = prompt[asking.indices[resemblance.ranks[-1]] + 1 :]
        is_open = not punctuation.marks(prompt[-1:]).ends_statement[0]
        awaits_reply = is_open or np.isin(rest, message_ends).any()
        followers = (prompt[stop : stop + len(rest)] for stop in resemblance.stops)
        return bool(awaits_reply) and any(np.array_equal(each, rest) for each in followers)

    if not any(map(was_answered, resemblances)):
        return echoes
    for ranks, particulars, starts, stops in resemblances:  # a request may have several sentences
        echoes.is_frame[np.setdiff1d(ranks, particulars)] = True
        echoes.is_particular[particulars] = True
        for start, stop in zip(starts, stops, strict=True):
            echoes.is_echo[start:stop] = True
    return echoes


def _likely_sentences(
    prompt: np.ndarray, asking: Excerpts, punctuation: Punctuation
) -> Iterator[np.ndarray]:
    """Yield the ranks of the tokens in each sentence that is long and heavy enough."""
    is_last = punctuation.marks(prompt[asking.indices]).ends_statement
    is_last[:-1] |= np.diff(asking.indices) > 1
    least_weight = LEAST_SHARE * asking.weights.max()
    for ranks in np.split(np.arange(len(is_last)), np.flatnonzero(is_last) + 1):
        if len(ranks) > LEAST_FRAME and asking.weights[ranks].mean() >= least_weight:
            yield ranks


def _resemblance(ranks: np.ndarray, tokens: np.ndarray, text: np.ndarray) -> Resemblance | None:
    """Find the sentences of a text that begin and end as these tokens do.

    There are none if the text has the very same sentence, or does not mention the particulars.
    Those that resemble it are then the best that a search can find.
    """
    sentence = tokens[1:]  # a first word has other tokens after a space than on a new line
    length = len(sentence)
    starts = occurrences(sentence[:OPENING], text)
    columns = np.arange(length + LONGEST_PARTICULARS)
    earlier = text.take(starts[:, None] + columns, mode="clip")  # [starts, columns]
    same_first = _leading_count(earlier[:, :length] == sentence)
    if (same_first == length).any():
        return None

    # An earlier sentence ends where it next has this one's last token.
    may_end = (earlier == sentence[-1]) & (columns > same_first[:, None])
    lengths = may_end.argmax(1) + 1
    from_the_end = np.maximum(lengths[:, None] - 1 - columns[:length], 0)
    same_last = _leading_count(np.take_along_axis(earlier, from_the_end, 1) == sentence[::-1])

    frames = same_first + same_last
    resembles = may_end.any(1) & (frames >= max(LEAST_FRAME, length / 2))
    resembles &= frames < np.minimum(lengths, length)  # each has words of its own
    resembles &= np.maximum(lengths, length) - frames <= LONGEST_PARTICULARS
    if not resembles.any():
        return None
    particulars = slice(same_first[resembles].min(), length - same_last[resembles].min())
    if not _mentions(text, sentence[particulars]):
        return None
    first_words = np.maximum(starts - 1, 0)
    stops = starts + lengths
    return Resemblance(ranks, ranks[1:][particulars], first_words[resembles], stops[resembles])


def _mentions(text: np.ndarray, particulars: np.ndarray) -> bool:
    """Whether a text has their last token, or last two, and not often. Others may be respelt."""
    counts = (len(occurrences(particulars[-last:], text)) for last in (1, 2))
    return any(0 < count <= COMMON * len(text) for count in counts)


def _leading_count(flags: np.ndarray) -> np.ndarray:
    """Count the flags with which each row begins, up to its first False."""
    return np.logical_and.accumulate(flags, 1).sum(1)
