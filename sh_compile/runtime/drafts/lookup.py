"""Guesses how a text goes on, from the places where its end has stood before.

    the quick brown fox ... a quick glance ... the quick
    ^^^^^^^^^ 2 tokens        ^^^^^ 1 token    ^^^^^^^^^       "brown" gets 8 votes, "glance" 1

Each earlier place votes for the token that follows it, with the cube of the length of its match.
The winner's votes, and those against it, give the odds that it is right. The places that have voted
for it then choose the next token. This is like suffix decoding (Oliaro et al., arXiv 2411.04975),
but it scans the ids and keeps no tree, so it needs no memory.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ..tokens import NO_ID

LONGEST_MATCH = 32  # a longer one says no more
MOST_PLACES = 128  # that vote; of more, those with longer matches are taken, and then the newest
NARROWINGS = 4  # the length up to which matches are compared in choosing them
LEAST_CHANCE = 0.15  # a draft ends before a token that is less likely to be reached and right
# The log-odds of a guess are VOTE_WEIGHT * log(its votes / those against), plus the reply's
# *trust*. That follows how its guesses have fared, verified or not.
VOTE_WEIGHT = 0.4
FIRST_TRUST = -0.6
LEARNING_RATE = 0.1


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each token, that it and all before it are right


NO_DRAFT = Draft([], [])


class Drafter:
    """Proposes drafts for one reply. What it proposes depends on the text alone."""

    def __init__(self, end_ids: Collection[int]) -> None:
        self._never_drafted = {NO_ID, *end_ids}
        self._trust = FIRST_TRUST
        self._guesses = deque[tuple[int, float]]()  # the coming tokens, each with its own chance

    def learn(self, token: int) -> None:
        """Compare the reply's next token with the guess for it, if there is one."""
        if not self._guesses:
            return
        guess, chance = self._guesses.popleft()
        self._trust += LEARNING_RATE * ((guess == token) - chance)
        if guess != token:
            self._guesses.clear()

    def propose(self, ids: np.ndarray, token: int, most: int) -> Draft:
        """Guess up to ``most`` tokens that follow ``ids`` and ``token``."""
        text = np.append(ids, np.array(token, ids.dtype))
        matches = find_matches(text)
        self._guesses.clear()
        draft = Draft([], [])
        reached = 1.0
        while matches and len(draft.tokens) < most:
            guess, evidence = _vote(text, matches)
            chance = 1 / (1 + math.exp(-evidence - self._trust))
            self._guesses.append((guess, chance))
            reached *= chance
            if reached < LEAST_CHANCE or guess in self._never_drafted:
                break
            draft.tokens.append(guess)
            draft.chances.append(reached)
            matches = [
                (stop + 1, min(length + 1, LONGEST_MATCH))
                for stop, length in matches
                if text.item(stop) == guess and stop + 1 < len(text)
            ]
        return draft


def find_matches(text: np.ndarray) -> list[tuple[int, int]]:
    """List the earlier runs of tokens that equal the text's end, as (stop, length), in order."""
    stops = np.flatnonzero(text[:-1] == text[-1]) + 1
    for length in range(2, NARROWINGS + 1):
        if len(stops) <= MOST_PLACES:
            break
        longer = stops[(stops >= length) & (text[stops - length] == text[-length])]
        if not len(longer):
            break
        stops = longer
    stops = stops[-MOST_PLACES:]
    distances = np.arange(1, min(LONGEST_MATCH, len(text)) + 1)
    indices = stops[:, None] - distances  # [places, distances]
    is_equal = (indices >= 0) & (text[indices] == text[-distances])
    lengths = np.logical_and.accumulate(is_equal, axis=1).sum(1)
    return list(zip(stops.tolist(), lengths.tolist(), strict=True))


def _vote(text: np.ndarray, matches: list[tuple[int, int]]) -> tuple[int, float]:
    """Return the token with the most votes, the newest among equals, and the evidence for it."""
    votes = defaultdict[int, int](int)
    for stop, length in reversed(matches):
        votes[text.item(stop)] += length**3
    winner = max(votes, key=votes.__getitem__)
    against = sum(votes.values()) - votes[winner]
    return winner, VOTE_WEIGHT * math.log(votes[winner] / (1 + against))
