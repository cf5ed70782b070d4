"""Takes a decode step with the drafts that are worth verifying, or else a plain one.

A draft never reaches across an eviction, a restart or a position limit. Nor does a row draft in the
step that evicts or restarts, since neither could be taken back.
"""

import functools
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from ..cache import Cache
from ..engine import Engine
from ..executor import needs_extras
from ..tokens import NO_TOKENS
from .lengths import Prospect, choose_lengths
from .lookup import NO_DRAFT, Draft
from .speculation import Speculation
from .verification import DecodeStep, PlainStep, Proposal, Verification


class Speculator:
    """Stands for ``Engine.decode`` where replies may draft."""

    def __init__(self, engine: Engine, *, waits_for_all_rows: bool) -> None:
        """If the batch lasts as long as its longest reply, only what all rows gain saves time."""
        self.engine = engine
        self._saving = min if waits_for_all_rows else statistics.fmean

    def decode(
        self, cache: Cache, tokens: list[int | None], speculations: Sequence[Speculation | None]
    ) -> DecodeStep:
        """Add a token to each row that has one, and perhaps a draft. Close the step after use."""
        active = {row: token for row, token in enumerate(tokens) if token is not None}
        speculating = {row: each for row in active if (each := speculations[row]) is not None}
        if not speculating:
            return PlainStep(cache, self.engine.decode(cache, tokens))
        for row, speculation in speculating.items():
            speculation.add(active[row])
        if any(self._recalls_next(each, active[row]) for row, each in speculating.items()):
            self.catch_up(cache, speculating)

        proposals = self._propose(cache, active, speculating)
        width = max(len(each.backlog) + len(each.new_tokens) for each in proposals.values())
        start = time.perf_counter()
        step: DecodeStep
        if width == 1:
            step = PlainStep(cache, self.engine.decode(cache, tokens))
        else:
            step = self._verify(cache, proposals)
        self.engine.step_costs.observe(cache.batch_size, width, time.perf_counter() - start)
        return step

    def catch_up(self, cache: Cache, speculations: Mapping[int, Speculation]) -> None:
        """Let these rows take in their backlogs, so that they hold all their accepted tokens."""
        behind = {row: each for row, each in speculations.items() if each.ahead is not None}
        if not behind:
            return
        executor = self.engine.executor
        tokens = [NO_TOKENS] * cache.batch_size
        for row, speculation in behind.items():
            tokens[row] = speculation.backlog(cache.sequences[row])
        with cache.updating(), self.engine.runner.running():
            executor.run(cache, tokens, width=executor.prefill_width(tokens), pick=NO_TOKENS)
            for row, speculation in behind.items():
                assert speculation.ahead is not None
                cache.set_sequence(row, speculation.ahead)
                speculation.ahead = None

    def _recalls_next(self, speculation: Speculation, token: int) -> bool:
        """Whether a row with a backlog needs spans, which must come between that and its token."""
        recaller = self.engine.recaller
        if recaller is None or speculation.ahead is None:
            return False
        return bool(recaller.spans_for_reply(speculation.ahead, token))

    def _propose(
        self, cache: Cache, tokens: dict[int, int], speculations: dict[int, Speculation]
    ) -> dict[int, Proposal]:
        """Decide what the step gives each row that has a token."""
        backlogs = dict.fromkeys(tokens, NO_TOKENS)
        drafts = dict.fromkeys(tokens, NO_DRAFT)
        may_draft = self.engine.runner.can_verify_drafts(cache.batch_size, needs_extras(cache))
        for row, speculation in speculations.items():
            backlogs[row] = speculation.backlog(cache.sequences[row])
            if may_draft:
                drafts[row] = self._draft(cache, row, tokens[row], speculation)

        lengths = [0] * len(tokens)
        if any(draft.tokens for draft in drafts.values()):
            prospects = [Prospect(len(backlogs[row]), drafts[row].chances) for row in tokens]
            cost = functools.partial(self.engine.step_costs.cost, cache.batch_size)
            lengths = choose_lengths(prospects, cost, self._saving)
        return {
            row: Proposal(backlogs[row], token, drafts[row].tokens[:length], speculations.get(row))
            for (row, token), length in zip(tokens.items(), lengths, strict=True)
        }

    def _draft(self, cache: Cache, row: int, token: int, speculation: Speculation) -> Draft:
        """Return as much of a row's draft as fits into one step."""
        cached = cache.sequences[row]
        draft = speculation.draft(cached, token)
        if not draft.tokens or self.engine.executor.must_evict(cached):
            return NO_DRAFT
        certain = np.append(speculation.backlog(cached), token)
        room = self.engine.room(cached, np.append(certain, draft.tokens))
        length = max(room - len(certain), 0)
        return Draft(draft.tokens[:length], draft.chances[:length])

    def _verify(self, cache: Cache, proposals: dict[int, Proposal]) -> Verification:
        # A row with a backlog is in the middle of a step's worth of tokens, so nothing is due.
        next_tokens = [NO_TOKENS] * cache.batch_size
        for row, proposal in proposals.items():
            if not len(proposal.backlog):
                next_tokens[row] = np.array([proposal.token])
            if proposal.speculation is not None:
                proposal.speculation.count(drafted=len(proposal.draft))
        with self.engine.decoding(cache, next_tokens):
            return Verification(self.engine, cache, proposals)
