"""What tests of drafts share: costs at which every draft is verified, and texts that quote."""

import numpy as np

from sh_compile.runtime.step_costs import StepCosts


class FreeSteps(StepCosts):
    def cost(self, rows, width):
        return 1.0


def always_drafting(engine):
    engine.step_costs = FreeSteps(is_timed=False)
    return engine


def quoting(prompt, length, seed=0):
    """Return runs of 1 to 25 of a prompt's tokens, so that drafts hold awhile and then fail."""
    random = np.random.default_rng(seed)
    reply = []
    while len(reply) < length:
        start = random.integers(len(prompt))
        reply += prompt[start : start + random.integers(1, 26)].tolist()
    return reply[:length]
