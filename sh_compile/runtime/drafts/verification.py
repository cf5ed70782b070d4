"""A decode step whose logits are handed out token by token, for as long as the drafts hold.

    logits = step.logits(rows)      those that follow each row's newest token
    step.accept(row, token)         True if the sampled token was drafted; then ask for logits again
    step.close()                    keeps the step in the rows that have accepted their whole draft

``speculation.py`` says what becomes of the other rows.
"""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..cache import Cache
from ..device import Array
from ..engine import Engine
from ..sequence import Features, Sequence
from .snapshot import Snapshot
from .speculation import Speculation


class DecodeStep(Protocol):
    """The cache cannot be used for anything else until the step is closed."""

    def logits(self, rows: list[int]) -> Array:
        """Return the logits [rows, vocabulary] that follow these rows' newest accepted tokens."""

    def accept(self, row: int, token: int) -> bool:
        """Add a row's next token if this step has its logits. If not, it goes to the next step."""

    def close(self) -> None:
        """Leave in the cache no trace of a token that has not been accepted."""


class PlainStep:
    """A ``DecodeStep`` without drafts."""

    def __init__(self, cache: Cache, logits: Array) -> None:
        self._cache = cache
        self._logits = logits

    def logits(self, rows: list[int]) -> Array:
        return _select(self._cache, self._logits, rows)

    def accept(self, row: int, token: int) -> bool:
        return False

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Proposal:
    """What a step gives one row: the accepted tokens that the cache lacks, a new one, a draft."""

    backlog: np.ndarray
    token: int
    draft: list[int] = field(default_factory=list)
    speculation: Speculation | None = None  # a row without one has neither backlog nor draft

    @property
    def new_tokens(self) -> list[int]:
        return [self.token, *self.draft]


@dataclass
class _Row:
    """How far one row has come through its proposal."""

    proposal: Proposal
    text: Sequence  # with the tokens that have been accepted
    features: Features | None  # of the new tokens
    first_pick: int  # the row of the step's logits that belongs to the first new token
    snapshot: Snapshot | None
    num_accepted: int = 0  # of the new tokens

    def accept_next(self) -> None:
        """Extend the text by one token, as a step without a draft would."""
        at = self.num_accepted
        features = None if self.features is None else self.features.of_tokens(at, at + 1)
        self.text = self.text.extended(np.array(self.proposal.new_tokens[at : at + 1]), features)
        self.num_accepted += 1


class Verification:
    """A ``DecodeStep`` that has run the model on each row's proposal at once."""

    def __init__(self, engine: Engine, cache: Cache, proposals: dict[int, Proposal]) -> None:
        """The proposals, by row, fit into one step, and no row with a draft has to evict first."""
        self._recaller = engine.recaller
        self._cache = cache
        tokens = [np.empty(0, np.int64)] * cache.batch_size
        for row, proposal in proposals.items():
            tokens[row] = np.append(proposal.backlog, proposal.new_tokens)
        width = max(map(len, tokens))
        picks = {
            row: range(row * width + len(proposal.backlog), row * width + len(tokens[row]))
            for row, proposal in proposals.items()
        }

        engine.executor.widen(cache, tokens, width)
        drafting = [row for row, proposal in proposals.items() if proposal.draft]
        snapshots = {row: Snapshot(cache, row, len(tokens[row])) for row in drafting}
        pick = np.array([each for row_picks in picks.values() for each in row_picks])
        self._logits, features = engine.executor.run(cache, tokens, width=width, pick=pick)

        self._rows: dict[int, _Row] = {}
        first_pick = 0
        for row, proposal in proposals.items():
            ahead = proposal.speculation and proposal.speculation.ahead
            own = features[row]
            self._rows[row] = _Row(
                proposal=proposal,
                text=ahead or cache.sequences[row],
                features=own and own.of_tokens(len(proposal.backlog), len(tokens[row])),
                first_pick=first_pick,
                snapshot=snapshots.get(row),
            )
            self._rows[row].accept_next()
            if not proposal.draft:  # it may have evicted, and there is nothing to take back
                cache.set_sequence(row, self._rows[row].text)
            first_pick += len(picks[row])
        cache.is_verifying = True

    def logits(self, rows: list[int]) -> Array:
        picks = [self._rows[row].first_pick + self._rows[row].num_accepted - 1 for row in rows]
        return _select(self._cache, self._logits, picks)

    def accept(self, row: int, token: int) -> bool:
        progress = self._rows[row]
        draft = progress.proposal.draft
        if draft[progress.num_accepted - 1 : progress.num_accepted] != [token]:
            return False
        # The step has computed the token's logits without the spans that it may call for.
        if self._recaller is not None and self._recaller.spans_for_reply(progress.text, token):
            return False
        progress.accept_next()
        speculation = progress.proposal.speculation
        assert speculation is not None
        speculation.add(token)
        speculation.count(accepted=1)
        return True

    def close(self) -> None:
        self._cache.is_verifying = False
        with self._cache.updating():
            for row, progress in self._rows.items():
                ahead = None
                if progress.num_accepted == len(progress.proposal.new_tokens):
                    self._cache.set_sequence(row, progress.text)
                else:
                    assert progress.snapshot is not None
                    progress.snapshot.restore()
                    ahead = progress.text
                if progress.proposal.speculation is not None:
                    progress.proposal.speculation.ahead = ahead


def _select(cache: Cache, logits: Array, rows: list[int]) -> Array:
    """Return some rows of the logits, given in ascending order. Neighbours need no copy."""
    if rows[-1] - rows[0] < len(rows):
        return logits[rows[0] : rows[-1] + 1]
    return logits[cache.device.array(np.array(rows))]
