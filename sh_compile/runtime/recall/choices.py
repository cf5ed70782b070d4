"""Which spans a row should have back: for the question in a prompt, and as its reply goes on."""

from dataclasses import dataclass

import numpy as np

from ...layout import Recall
from ..row import Row
from .lexicon import Lexicon
from .search import Search

QUESTION = 64  # a prompt's last tokens, which are searched for, and are read after the spans
REPLY = 16  # the newest tokens, which are searched for while writing
EVERY = 4  # tokens between those searches
# Reading a span costs several decode steps, so a reply gets one only if it scores this much, and
# this many times as much as any that is back.
LEAST_SCORE, MARGIN = 3.4, 1.5

Spans = dict[int, int]  # the place among a row's spans -> the start of the one to put there


@dataclass(frozen=True)
class Chooser:
    recall: Recall
    lexicon: Lexicon
    budget: int

    def question_start(self, prompt: np.ndarray, read: int) -> int:
        """Among the tokens that have not been ``read``, unless those are only a few."""
        length = min(QUESTION, self.budget // 3, max(len(prompt) - read, REPLY))
        return max(len(prompt) - length, 0)

    def for_question(self, row: Row, query: np.ndarray) -> Spans:
        search = self._search(row, query[-4 * QUESTION :], row.seen)
        return (
            dict(enumerate(row.lead + start for start in search.best(self.recall.spans)))
            if search
            else {}
        )

    def for_reply(self, row: Row, written: np.ndarray) -> Spans:
        if row.seen % EVERY:
            return {}
        newest = np.concatenate([row.text[-QUESTION:], written])
        # The newest text is still there, and a reply is apt to repeat the words of its question.
        end = row.seen - max(self.budget // 4, REPLY)
        if not (search := self._search(row, newest[-REPLY:], end)) or not (best := search.best(1)):
            return {}
        start = row.lead + best[0]
        score, *others = search.scores(
            [row.text[s : s + self.recall.span] for s in (start, *row.recalled)]
        )
        if score < max(LEAST_SCORE, MARGIN * max(others, default=0)):
            return {}
        if len(others) < self.recall.spans:
            return {len(others): start}
        # The first was the best for the question, and stays if there are others.
        first = min(len(others) - 1, 1)
        return {first + int(np.argmin(others[first:])): start}

    def _search(self, row: Row, query: np.ndarray, end: int) -> Search | None:
        text = row.text[row.lead : max(end, 0)]
        return (
            Search(text, query, self.recall.span, self.lexicon)
            if len(text) >= self.recall.span
            else None
        )
