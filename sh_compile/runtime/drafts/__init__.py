"""Speculative decoding with drafts from a sequence's own text, and no second model.

    text     ... the quick brown fox jumps ... the quick
    step     quick | brown fox jumps             the reply's newest token, and a *draft*
    sampled  brown   fox   ran                   two drafted tokens are accepted

Each token is sampled as it would be without drafts. The draft only has its logits ready.

``lookup.py`` proposes drafts, ``lengths.py`` decides how much of each is worth its time, and
``speculator.py`` takes the step. ``verification.py`` accepts the tokens, or takes them back.
"""

from .speculation import LONGEST_DRAFT, DraftUse, Speculation
from .speculator import Speculator
from .verification import DecodeStep
