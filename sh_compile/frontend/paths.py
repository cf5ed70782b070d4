"""Prove that a model's branches on the tokens change none of its logits.

A *decision* is a Python branch on a value that depends on the tokens, such as ``if mask.any()``.
The export has followed the *usual* path, on which every expert has tokens (``decisions.py``). A
decision that gets the other answer is *flipped*.

A *sketch* is a light trace of the model that is only read and never run (``frontend/sketch.py``).
The other paths are sketched, and each must compute what the usual one does if the selections that
it skips are empty. A path may also end in the model's own ``raise``. That is accepted only if the
model asks ``torch.compiler.is_compiling()``, and so allows a compiler to leave its checks out.

If Python keeps no record of any answer (``loops.py``), few paths are enough: for any two decisions
of a line, one path flips the first and not the second. Otherwise every combination is sketched, if
there are at most ``MOST_PATHS``.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..errors import UnsupportedModelError
from ..passes import always_holds, compute_alike
from . import lines
from .decisions import Decision
from .sketch import Example, Sketcher
from .tracing import ASKS_FOR_VALUES, Tracing

MOST_PATHS = 64
DIFFERS = f"{ASKS_FOR_VALUES}, and sh_compile cannot show that each way computes the same"
TOO_MANY = (
    f"{ASKS_FOR_VALUES}, and may keep a record of the ways it took, of which there are too many "
    "to compare"
)


def prove_paths(tracing: Tracing, exported: Sequence[Decision], name: str, shape: Example) -> None:
    """Refuse the model unless all its paths compute what the exported one does.

    ``exported`` has the export's decisions, and ``shape`` says on which tokens to sketch.
    """
    prover = _Prover(tracing, name, shape)
    usual = prover.usual_decisions
    # The sketch stands for the export only if both have met the same decisions.
    if [x.line for x in usual] != [x.line for x in exported]:
        raise prover.refusal(DIFFERS, [*exported, *usual][0])
    is_settled = all(decision.is_independent for decision in usual) and prover.prove_in_pairs()
    if not is_settled:
        prover.prove_every_path()


class _Prover:
    """Sketches the usual path when it is made, and compares other paths with that one."""

    def __init__(self, tracing: Tracing, name: str, shape: Example) -> None:
        assert tracing.decisions is not None
        self.tracing = tracing
        self.decisions = tracing.decisions
        self.name = name
        self.shape = shape
        try:
            self.usual = Sketcher(shape).trace(tracing.decoder, name)
        except Exception as error:
            raise UnsupportedModelError(name, "forward", DIFFERS, lines.of_error(error)) from error
        self.usual_decisions = self.decisions.made
        self.usual_tests = tracing.tested
        for absence in map(self.usual.about_node, self.decisions.impossible):
            if absence is None or not always_holds(absence):
                raise self.refusal(ASKS_FOR_VALUES, self.usual_decisions[0])

    def refusal(self, reason: str, decision: Decision) -> UnsupportedModelError:
        return UnsupportedModelError(self.name, "forward", reason, decision.line)

    def prove_in_pairs(self) -> bool:
        """Flip the decisions of one line at a time.

        Return False if a path has a decision at a new line, or one of which Python keeps a record.
        """
        counts = Counter(decision.line for decision in self.usual_decisions)
        for line, count in counts.items():
            for visits in _separating(count):
                while visits:
                    made, has_raised = self._compare(_at_visits(line, visits))
                    if any(x.line not in counts or not x.is_independent for x in made):
                        return False
                    # A path that has raised says nothing about the decisions that come later.
                    last = sum(x.line == line for x in made) - 1
                    visits = visits - {last} if has_raised else set()
        return True

    def prove_every_path(self) -> None:
        """Walk the tree of all answers. A path is known by the numbers of its flipped decisions."""
        waiting = [frozenset([number]) for number in range(len(self.usual_decisions))]
        for tried in itertools.count():
            if not waiting:
                return
            if tried + len(waiting) > MOST_PATHS:
                recorded = (x for x in self.usual_decisions if not x.is_independent)
                raise self.refusal(TOO_MANY, next(recorded, self.usual_decisions[0]))
            flipped = waiting.pop(0)
            made, _ = self._compare(_at_numbers(flipped))
            waiting += [flipped | {later} for later in range(max(flipped) + 1, len(made))]

    def _compare(self, flips: Callable[[int, str], bool]) -> tuple[list[Decision], bool]:
        """Sketch one path and judge it. Return its decisions, and whether it ends in a raise."""
        sketcher = Sketcher(self.shape)
        usual_flips = self.decisions.flips
        self.decisions.flips = flips
        failure = None
        try:
            other = sketcher.trace(self.tracing.decoder, self.name)
        except Exception as error:
            failure = error
        finally:
            self.decisions.flips = usual_flips
        made = self.decisions.made
        flipped = [decision for decision in made if decision.is_flipped]
        culprit = (flipped or self.usual_decisions)[0]
        # If this path tests a size that the usual one does not, other sizes may lead to yet another
        # path, which no sketch here would show.
        backed = {x for x in sketcher.guards | self.tracing.tested if _is_on_sizes(x)}
        if not backed <= self.usual.guards | self.usual_tests:
            raise self.refusal(DIFFERS, culprit) from failure
        if failure is not None:
            is_check = made and made[-1].is_flipped and lines.raised_on_purpose(failure)
            if not (is_check and self.tracing.is_compiling.was_asked):
                raise self.refusal(ASKS_FOR_VALUES, culprit) from failure
            return made, True
        absences = (other.about_node(x.absence) for x in flipped if x.absence is not None)
        if not compute_alike(self.usual.graph, other.graph, filter(None, absences)):
            raise self.refusal(DIFFERS, culprit)
        return made, False


def _is_on_sizes(condition: sympy.Basic) -> bool:
    return bool(condition.free_symbols) and not free_unbacked_symbols(condition)


def _separating(count: int) -> Iterator[set[int]]:
    """Yield few sets of the numbers below ``count``. For any a and b, one set has a but not b.

    Each number is put into a different half of the sets. No half lies within another, so a has a
    set that b lacks. About log2(count) sets are enough.
    """
    sets = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= count)
    halves = list(itertools.islice(itertools.combinations(range(sets), (sets + 1) // 2), count))
    for one in range(sets):
        yield {number for number, half in enumerate(halves) if one in half}


def _at_visits(line: str, visits: Collection[int]) -> Callable[[int, str], bool]:
    """Return a rule that flips the decisions at a line whose turns there are in ``visits``."""
    counter = itertools.count()
    return lambda number, at: at == line and next(counter) in visits


def _at_numbers(numbers: Collection[int]) -> Callable[[int, str], bool]:
    """Return a rule that flips the decisions of these numbers, counted over the whole call."""
    return lambda number, at: number in numbers
