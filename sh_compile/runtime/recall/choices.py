"""Which spans a row should have back: for the question in a prompt, and as its reply goes on."""

from dataclasses import dataclass

import numpy as np

from ...layout import Recall
from ..row import Row
from .search import Search
from .simhash import SimHashTable
from .spans import Spans

QUESTION = 64  # a prompt's last tokens, which are searched for, and are read after the spans
LONGEST_QUERY = 256  # of one that a caller gives, only so many last tokens count
REPLY = 16  # the newest tokens, which are searched for while writing
EVERY = 4  # tokens between those searches
# Reading a span costs several decode steps, so a reply gets one only if it scores this much, and
# this many times as much as any that is back.
LEAST_SCORE = 3.4
MARGIN = 1.5


@dataclass(frozen=True)
class Chooser:
    recall: Recall
    simhash: SimHashTable
    budget: int

    def question_start(self, prompt: np.ndarray) -> int:
        return max(len(prompt) - min(QUESTION, self.budget // 3), 0)

    def for_question(self, row: Row, query: np.ndarray, read: int = 0) -> Spans:
        """The row's last ``read`` tokens are the query's first, which must not find themselves."""
        if (search := self._search(row, query[-LONGEST_QUERY:], row.seen - read)) is None:
            return {}
        return dict(enumerate(row.lead + start for start in search.best(self.recall.spans)))

    def for_reply(self, row: Row, written: np.ndarray) -> Spans:
        if row.seen % EVERY:
            return {}
        # The newest text is still there, and a reply is apt to repeat the words of its question.
        end = row.seen - max(self.budget // 4, REPLY)
        search = self._search(row, np.append(row.text[-REPLY:], written)[-REPLY:], end)
        if search is None or not (best := search.best(1)):
            return {}
        starts = np.array([row.lead + best[0], *row.recalled])
        score, *others = search.scores(row.text[starts[:, None] + np.arange(self.recall.span)])
        if score < max(LEAST_SCORE, MARGIN * max(others, default=0)):
            return {}
        if len(others) < self.recall.spans:
            return {len(others): int(starts[0])}
        # The first was the best for the question, and stays if there are others.
        first = min(len(others) - 1, 1)
        return {first + int(np.argmin(others[first:])): int(starts[0])}

    def _search(self, row: Row, query: np.ndarray, end: int) -> Search | None:
        if end - row.lead < self.recall.span:
            return None
        return Search(row.text[row.lead : end], query, self.recall.span, self.simhash)
