"""How much of each row's draft a step verifies: as much as gives the most tokens for the time.

A step costs more for each column, and all rows are padded to the longest. A rejection costs again,
since the tokens before it are run once more in the next step, as a *backlog*.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

# A draft must promise this rate, where a plain step has 1, to make up for the work around it.
LEAST_RATE = 1.05

# From the tokens that each row gains, to the steps that the batch saves.
Saving = Callable[[list[float]], float]


class Prospect(NamedTuple):
    """What one row of the batch has to offer."""

    backlog: int
    chances: Sequence[float]  # for each drafted token, that it and all before it are accepted


def choose_lengths(
    prospects: list[Prospect], cost: Callable[[int], float], saving: Saving
) -> list[int]:
    """Return how many drafted tokens each row verifies.

    ``cost`` gives the time of a step with so many columns, where a plain step takes 1.
    """
    narrowest = max(prospect.backlog for prospect in prospects) + 1
    widest = max(prospect.backlog + 1 + len(prospect.chances) for prospect in prospects)
    costs = [0.0, *map(cost, range(1, widest + 1))]
    # For each row, by the length of its draft:
    gains = [list(itertools.accumulate(each.chances, initial=0.0)) for each in prospects]
    replays = [_replay_costs(each, costs) for each in prospects]

    best = [0] * len(prospects)
    best_rate = LEAST_RATE
    for width in range(narrowest, widest + 1):
        lengths = [min(len(each.chances), width - 1 - each.backlog) for each in prospects]
        steps = 1 + saving([gain[length] for gain, length in zip(gains, lengths, strict=True)])
        replay = sum(replay[length] for replay, length in zip(replays, lengths, strict=True))
        rate = steps / (1 + costs[width] - costs[narrowest] + replay)
        if rate > best_rate:
            best = lengths
            best_rate = rate
    return best


def _replay_costs(prospect: Prospect, costs: list[float]) -> list[float]:
    """Return what a rejection is expected to add to the next step, for each length of the draft."""
    totals = [0.0]
    for accepted, (reached, passed) in enumerate(itertools.pairwise([1.0, *prospect.chances])):
        next_width = prospect.backlog + 1 + accepted + 1
        totals.append(totals[-1] + (reached - passed) * (costs[next_width] - 1))
    return totals
