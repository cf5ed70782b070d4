"""Follows a *chain* from the sentence that matches a question, to facts that do not match it.

    the question        Which variables hold 42559?
    its best match      FUJEE = 42559
    the chain           DHPIJ = FUJEE  ...  WDHQW = DHPIJ  ...  LZADZ = WDHQW

A *link* is a pair of rare tokens that the text has in just two places, and the question has not. A
sentence leads on if all of its new links go to one other sentence.

Any prose has a link or two by chance, and their spans would push the answer's out. So only a longer
chain comes back.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from ..tokens import occurrences
from .attention_search import Found, ranked
from .punctuation import Punctuation

MOST_MENTIONS = 5  # of either token of a link
SHORTEST_CHAIN = 3  # links
REACH = 24  # a sentence is read no further than this, either way
LEAD = 3 / 8  # the share of a span that stands before its link


class Links:
    """The links in a text. ``asked`` holds the ids of the question."""

    def __init__(self, text: np.ndarray, asked: np.ndarray, punctuation: Punctuation) -> None:
        self.text = text
        self.asked = asked
        self.punctuation = punctuation

    def added_to(
        self, found: list[Found], spot: int, *, usable: np.ndarray, length: int, count: int
    ) -> list[Found]:
        """Return up to ``count`` spans: a search's, and those of a chain, which score as its best.

        ``spot`` is where the best span matches the question, and ``usable`` marks the tokens of the
        text that a span may hold.
        """
        best, *others = found
        chain = list(itertools.islice(self._chain(spot), max(count - 1, SHORTEST_CHAIN)))
        if len(chain) < SHORTEST_CHAIN:
            return found
        linked = []
        for link in chain:
            start = np.clip(link - round(LEAD * length), usable.argmax(), len(usable) - length)
            if usable[start : start + length].all() and usable[link]:
                linked.append(Found(int(start), best.asked_at, best.score))
        return ranked(best, others + linked, apart=length // 2)[:count]

    def _chain(self, spot: int) -> Iterator[int]:
        """Yield the place to which the sentence at ``spot`` leads, then the next, and so on."""
        is_read = np.zeros(len(self.text), bool)
        sentence = self._sentence_at(spot)
        while True:
            is_read[sentence] = True
            targets = [link for link in self._links_in(sentence) if not is_read[link]]
            if not targets:
                return
            sentence = self._sentence_at(targets[0])
            if not all(sentence.start <= link < sentence.stop for link in targets):
                return
            yield targets[0]

    def _links_in(self, sentence: slice) -> Iterator[int]:
        """Yield the other place of each link in a sentence."""
        tokens = self.text[sentence]
        counts = np.array([np.count_nonzero(self.text == token) for token in tokens])
        is_rare = counts <= MOST_MENTIONS
        is_asked = np.isin(tokens, self.asked)
        for offset in np.flatnonzero(is_rare[:-1] & is_rare[1:] & ~(is_asked[:-1] & is_asked[1:])):
            places = occurrences(tokens[offset : offset + 2], self.text)
            if len(places) == 2:
                yield int(places[places != sentence.start + offset][0])

    def _sentence_at(self, spot: int) -> slice:
        start = max(spot - REACH, 0)
        stop = min(spot + REACH, len(self.text))
        marks = self.punctuation.marks(self.text[start:stop])
        stops = start + 1 + np.flatnonzero(marks.ends_statement)
        return slice(stops[stops <= spot].max(initial=start), stops[stops > spot].min(initial=stop))
