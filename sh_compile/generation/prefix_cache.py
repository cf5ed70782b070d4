"""Decides which states of a prompt to keep for later requests, and which to drop first.

A cache that has evicted cannot be cut back to a prefix, so a prefix is shared through a
*checkpoint*: a copy of a row, made while the row held just that prefix.

A hit must never change a reply. A row's state follows from its tokens and its pin alone only until
recall has brought evicted text back for one particular question, which first happens at the
prompt's *recall point*. So no checkpoint is made after that, and a checkpoint serves a prompt only
if it ends at or before that prompt's own recall point.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ..runtime import Cache, Engine, Sequence
from .request import Request

LEAST_SAVING = 16  # tokens; a checkpoint that adds fewer to the one before it is not worth a row
# The first prompt about a document does not show where the document ends. So it leaves checkpoints
# for later prompts that replace up to so many of its last tokens.
LIKELY_QUESTION_LENGTHS = 512, 128
# A checkpoint that different prompts share must outlast the three that one of them may leave.
REPRIEVES = 3


class Kind(Enum):
    """Why a checkpoint was made."""

    SYSTEM = auto()  # after the system message and the tools' definitions
    BRANCH = auto()  # where prompts have gone different ways, or are likely to
    END = auto()  # as late in a conversation as can be, for its next turn


@dataclass(eq=False)
class Prefix:
    """A checkpoint in a row of the server's cache memory."""

    cache: Cache  # of one row
    row: int
    kind: Kind
    salt: str  # its request's `cache_salt`; only a request with the same one may reuse it
    reprieves: int = 0  # how often it is still passed over when it is next to be dropped

    @property
    def length(self) -> int:
        return self.cache.seen[0]


class Stop(NamedTuple):
    """A checkpoint that is to be made, once so many tokens of a prompt have been prefilled."""

    length: int
    kind: Kind


class PrefixCache:
    """The checkpoints of all requests, in the order in which they would be dropped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._prefixes: list[Prefix] = []

    def __iter__(self) -> Iterator[Prefix]:
        """Iterate over a copy, so that another thread may do so too."""
        return iter(self._prefixes.copy())

    def look_up(self, request: Request) -> tuple[Prefix | None, list[Stop]]:
        """Return the checkpoint that a request starts from, if any, and those that it will make."""
        usable = self._usable(request)
        hit = usable[-1] if usable else None
        stops = self._plan(request, hit)
        # A later prompt may depart sooner than this one, so each kind's longest counts as used.
        for prefix in {prefix.kind: prefix for prefix in usable}.values():
            self._prefixes.remove(prefix)
            self._prefixes.append(prefix)
            prefix.reprieves = 0 if prefix.kind is Kind.END else REPRIEVES
        return hit, stops

    def supersede(self, sequence: Sequence, salt: str) -> None:
        """Make the earlier ends of a conversation that has gone on the first to be dropped."""
        earlier = [
            prefix
            for prefix in self._matching(salt, sequence.pinned)
            if prefix.kind is Kind.END
            and prefix.cache.sequences[0].is_prefix_of(sequence.ids.array)
        ]
        self._prefixes.sort(key=lambda prefix: prefix not in earlier)

    def add(self, prefix: Prefix) -> None:
        self._prefixes.append(prefix)

    def drop_one(self) -> Prefix | None:
        """Forget the checkpoint that is least likely to be used. Return it, if there was any."""
        while self._prefixes:
            oldest = self._prefixes.pop(0)
            if not oldest.reprieves:
                return oldest
            oldest.reprieves -= 1
            self._prefixes.append(oldest)
        return None

    def _matching(self, salt: str, pin: int) -> list[Prefix]:
        return [x for x in self._prefixes if x.salt == salt and x.cache.sequences[0].pinned == pin]

    def _usable(self, request: Request) -> list[Prefix]:
        """List the checkpoints that a request could start from, the longest last."""
        shareable = request.prompt[: self._shareable_length(request, len(request.prompt) - 1)]
        matching = self._matching(request.cache_salt, request.pin)
        usable = [x for x in matching if x.cache.sequences[0].is_prefix_of(shareable)]
        return sorted(usable, key=lambda prefix: prefix.length)

    def _shareable_length(self, request: Request, common: int) -> int:
        """Return the longest checkpoint for all prompts that go on from these ``common`` tokens."""
        return min(common, self._engine.recall_point(request.prompt[: common + 1], request.pin))

    def _plan(self, request: Request, hit: Prefix | None) -> list[Stop]:
        """List the checkpoints that a request is to make after ``hit``, the shortest first."""
        prompt = request.prompt
        start = 0 if hit is None else hit.length
        branch = 0
        for prefix in self._matching(request.cache_salt, request.pin):
            common = prefix.cache.sequences[0].shared_length(prompt)
            if common < prefix.length:
                branch = max(branch, common)

        commons = [(request.system_length, Kind.SYSTEM), (branch, Kind.BRANCH)]
        if hit is None or hit.kind is not Kind.END:  # or else a conversation merely goes on
            commons += [
                (len(prompt) - length, Kind.BRANCH)
                for length in LIKELY_QUESTION_LENGTHS
                if len(prompt) - start > 3 * length
            ]
        commons.append((len(prompt), Kind.END))

        stops = []
        for common, kind in sorted(commons, key=lambda pair: pair[0]):
            length = self._shareable_length(request, min(common, len(prompt) - 1))
            if length >= start + LEAST_SAVING:
                stops.append(Stop(length, kind))
                start = length
        return stops
