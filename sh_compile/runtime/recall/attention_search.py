"""Finds the spans of a text that some tokens ask for, by the model's attention and by their ids.

A *span* is a run of tokens of a fixed length. Each asking token gives each span a *vote*: the root
of the attention that the retrieval heads would pay to the span, plus the worth of the token's best
match in it, alone or with its predecessor. The root lets several tokens that agree outweigh one
that is sure.

Which tokens are the question is only guessed, by their weights. But a question is short, and its
tokens agree. So a span's score is the largest weighted sum of the votes of any few neighbouring
tokens, a *phrase*.

An answer often stands just outside the span that matches its question. So the text on either side
of the best span competes for the other places too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..key_index import KeyIndex
from .blas import without_blas_threads
from .echoes import Echoes
from .excerpts import Excerpts
from .search import STRIDES, taper
from .terms import TokenMatches

TILE = 2048  # tokens that are scored at a time, so that memory does not grow with the text
CANDIDATES = 192  # spans that are kept from tile to tile, besides 16 for each one that is wanted
PHRASE = 16
LONGEST_PHRASE = 32  # with the tokens between that do not ask, such as those of a chat template
PHRASE_STRIDE = 4
MATCH_WEIGHT = 0.5  # the vote for a token that is unique in the text; full attention gives 1
PAIR_WEIGHT = 0.7  # the same for two neighbouring tokens, such as a first and a last name
# Any text resembles what stands around it. So a token has no vote for spans within NEIGHBOURS
# tokens, and its votes rise from NEARBY_WEIGHT to their full worth at a distance of NEARBY.
NEIGHBOURS = 32
NEARBY = 256
NEARBY_WEIGHT = 0.6
ANSWERED = 0.6  # what is left of a token's weight once its favourite span is chosen
# A question of three words can lose to prose that repeats an earlier passage. Most questions come
# last, so once the best span is chosen, the scores of the last few phrases count more.
CLOSING_PHRASES = 2
CLOSING_WEIGHT = 1.5
# The scores of the spans after and before the best one, as shares of its own.
FOLLOWING_SHARE = 0.6
PRECEDING_SHARE = 0.5
SPOT_WINDOW = 1, 2, 3, 2, 1  # how much a token's neighbours count, in finding the best match


class Found(NamedTuple):
    """A chosen span."""

    start: int
    asked_at: int  # the index in the prompt of the middle of the phrase that voted for it
    score: float


def ranked(best: Found, others: list[Found], apart: int) -> list[Found]:
    """Return ``best``, then the others by score. No two start less than ``apart`` tokens apart."""
    chosen = [best]
    for span in sorted(others, key=lambda span: -span.score):
        if all(abs(span.start - other.start) >= apart for other in chosen):
            chosen.append(span)
    return chosen


@without_blas_threads()
def attention_to(index: KeyIndex, query: np.ndarray) -> np.ndarray:
    """Return one token's attention to each of the index's tokens, as a mean over the heads.

    ``query`` is [query heads, width].
    """
    scores = np.concatenate([index.scores(query[None], tile) for tile in _tiles(len(index))], -1)
    weights = np.exp(scores[:, 0] - scores[:, 0].max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).mean(0)


class AttentionSearch:
    """The votes of some asking tokens for the spans of ``length`` tokens in a text.

    Args:
        queries: Of the asking tokens, [tokens, query heads, width].
        matches: Of the asking tokens' ids with the text's.
        echoes: Of the asking tokens in the text.
        usable: For each token of the text, whether a span may hold it.
    """

    def __init__(
        self,
        index: KeyIndex,
        asking: Excerpts,
        *,
        queries: np.ndarray,
        matches: TokenMatches,
        echoes: Echoes,
        usable: np.ndarray,
        length: int,
    ) -> None:
        self.index = index
        self.asking = asking
        self.queries = queries
        self.matches = matches
        self.echoes = echoes
        self.weights = echoes.weighted(asking)
        self.usable = usable
        self.length = length
        self.stride = max(length // STRIDES, 1)
        self.phrases = _phrases(asking.indices)

    @without_blas_threads()
    def best(self, count: int) -> list[Found]:
        """Return up to so many spans that do not overlap, the best first."""
        matching = self._most_voted(count)
        if not matching:
            return []
        best, *others = matching
        return ranked(best, others + self._context_of(best), apart=self.length)[:count]

    def spot_in(self, span: Found) -> int:
        """Return the token of a span around which the asking tokens' ids match best."""
        columns = self.matches.text_columns[span.start : span.start + self.length]
        worth = (self.weights[:, None] * self.matches.worth[:, columns]).max(0)
        return span.start + int(np.convolve(worth**2, SPOT_WINDOW, "same").argmax())

    def _most_voted(self, count: int) -> list[Found]:
        """Choose spans one by one. Tokens that have got their favourite then weigh less."""
        starts, votes = self._candidates(CANDIDATES + 16 * count)
        weights = self.weights.copy()
        favourite_votes = votes.max(1, initial=0) + 1e-9  # a divisor below, so never zero
        is_free = np.ones(len(starts), bool)
        chosen: list[Found] = []
        while len(chosen) < count and is_free.any():
            scores = (self.phrases * weights) @ votes * is_free
            if chosen:
                scores[:CLOSING_PHRASES] *= CLOSING_WEIGHT
            phrase, span = np.unravel_index(scores.argmax(), scores.shape)
            if scores[phrase, span] <= 0:
                break
            asked_at = int(np.median(self.asking.indices[self.phrases[phrase] > 0]))
            chosen.append(Found(int(starts[span]), asked_at, float(scores[phrase, span])))
            is_free &= abs(starts - starts[span]) >= self.length
            weights *= 1 - (1 - ANSWERED) * votes[:, span] / favourite_votes
        return chosen

    def _context_of(self, span: Found) -> list[Found]:
        """Return the usable spans that adjoin one."""
        adjoining = [
            Found(span.start + self.length, span.asked_at, FOLLOWING_SHARE * span.score),
            Found(span.start - self.length, span.asked_at, PRECEDING_SHARE * span.score),
        ]
        return [
            each
            for each in adjoining
            if 0 <= each.start <= len(self.usable) - self.length
            and self.usable[each.start : each.start + self.length].all()
        ]

    def _candidates(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts of the most promising spans, and their votes [asking tokens, spans]."""
        normalizers = self._log_normalizers()
        pair_worth = self._pair_worth()
        starts = np.empty(0, np.int64)
        votes = np.empty((len(self.queries), 0), np.float32)
        last_start = len(self.usable) - self.length
        for tile in _tiles(last_start + 1):
            new_starts, new_votes = self._votes(tile, normalizers, pair_worth)
            starts = np.concatenate([starts, new_starts])
            votes = np.concatenate([votes, new_votes], 1)
            # One phrase that repeats a long passage must not crowd out the others' favourites.
            scores = (self.phrases * self.weights) @ votes
            promise = scores / np.sqrt(scores.max(1, keepdims=True, initial=1e-9))
            kept = np.sort(np.argsort(-promise.max(0), kind="stable")[:count])
            starts = starts[kept]
            votes = votes[:, kept]
        return starts, votes

    def _log_normalizers(self) -> np.ndarray:
        """Return the softmax's log-sum-exp over the whole index: [query heads, asking tokens, 1].

        A token that looks for nothing attends to the first tokens, which no span holds.
        """
        sums = []
        for tile in _tiles(len(self.index)):
            scores = self.index.scores(self.queries, tile)
            largest = scores.max(-1, keepdims=True)
            scores -= largest
            sums.append(largest + np.log(np.exp(scores, out=scores).sum(-1, keepdims=True)))
        return np.logaddexp.reduce(sums)

    def _pair_worth(self) -> np.ndarray:
        """Return [asking tokens, 1]: what a match of a token and its predecessor is worth."""
        counts = np.sum([self.matches.pairs(tile).sum(1) for tile in _tiles(len(self.usable))], 0)
        rarity = self.matches.rarity(counts)[:, None] / self.matches.worth_of_unique
        return rarity**3  # most pairs are fairly rare, so only the rarest may count

    def _votes(
        self, tile: slice, normalizers: np.ndarray, pair_worth: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the usable spans that start in a tile, and their votes [asking tokens, spans]."""
        starts = np.arange(tile.start, tile.stop, self.stride)
        blocks_in_span = self.length // self.stride
        tokens = slice(tile.start, starts[-1] + blocks_in_span * self.stride)
        scores = self.index.scores(self.queries, tokens)
        scores -= normalizers
        attention = np.exp(scores, out=scores).mean(0)
        worth = self.matches.worth[:, self.matches.text_columns[tokens]]
        worth *= MATCH_WEIGHT / self.matches.worth_of_unique
        worth += PAIR_WEIGHT * pair_worth * self.matches.pairs(tokens)

        # Tokens are pooled in blocks of one stride, and the blocks then in spans.
        shape = len(self.queries), -1, self.stride
        attention = attention.reshape(shape) @ np.ones(self.stride, np.float32)
        worth = worth.reshape(shape).max(-1)
        span_attention = np.zeros((len(self.queries), len(starts)), np.float32)
        span_worth = np.zeros_like(span_attention)
        block_weights = taper(blocks_in_span * self.stride).reshape(-1, self.stride).mean(1)
        for block, weight in enumerate(block_weights):
            span_attention += weight * attention[:, block : block + len(starts)]
            np.maximum(span_worth, weight * worth[:, block : block + len(starts)], out=span_worth)

        votes = np.sqrt(span_attention) + span_worth
        # What a token gives to every span, as in a table of like rows, points to none of them.
        votes -= votes.mean(1, keepdims=True)
        votes = np.maximum(votes, 0) * self._by_distance(starts)
        votes[self.echoes.muted(starts, self.length)] = 0
        is_usable = sliding_window_view(self.usable, self.length)[starts].all(1)
        return starts[is_usable], votes[:, is_usable]

    def _by_distance(self, starts: np.ndarray) -> np.ndarray:
        """Return the factor [asking tokens, spans] by which votes for nearby spans are lessened."""
        past_start = self.asking.indices[:, None] - starts
        distance = np.maximum(-past_start, past_start - self.length)
        factor = NEARBY_WEIGHT + (1 - NEARBY_WEIGHT) * np.minimum(distance / NEARBY, 1)
        return np.where(distance >= NEIGHBOURS, factor, 0).astype(np.float32)


def _phrases(indices: np.ndarray) -> np.ndarray:
    """Return [phrases, asking tokens]: 1 where a phrase has a token. The last phrase is first."""
    ranks = np.arange(len(indices))
    ends = ranks[::-PHRASE_STRIDE, None]
    is_among_last = (ranks <= ends) & (ranks > ends - PHRASE)
    return (is_among_last & (indices > indices[ends] - LONGEST_PHRASE)).astype(np.float32)


def _tiles(length: int) -> Iterator[slice]:
    return (slice(start, min(start + TILE, length)) for start in range(0, length, TILE))
