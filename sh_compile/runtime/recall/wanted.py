"""Finds a *spot* that a reply wants: a place in its text that is no longer in the cache.

A span costs several decode steps, and a look-alike of what the reply is copying misleads it. So the
signs must be clear. Both functions take ``is_missing``, which ``missing_tokens`` gives.
"""

import numpy as np

from ..sequence import Sequence
from ..tokens import occurrences

LOOKAHEAD = 6  # the reply is likely to copy so many tokens after a spot, so they must be back too
SPOT = 4  # attention is summed over so many tokens on either side
LEAST_ATTENTION = 0.25
# Less will do if the reply ends in the tokens that lead up to the spot, as a quotation does.
LEAD = 3
LEAST_ATTENTION_AFTER_LEAD = 0.12
RARE = 1 / 400  # the largest share of the text that a rare token has


def missing_tokens(sequence: Sequence, end: int, span_length: int) -> np.ndarray:
    """Mark the tokens before ``end`` that the reply cannot count on. The later ones are cached."""
    is_missing = np.ones(end, bool)
    is_missing[: sequence.num_leading] = False
    for start, stop in sequence.recalled_ranges(span_length):
        is_missing[start : stop - LOOKAHEAD] = False
    return is_missing


def named_spot(sequence: Sequence, token: int, is_missing: np.ndarray) -> int | None:
    """If ``token`` completes a *name* whose mention is missing, return the end of that mention.

    A name is two rare tokens that the text has together only once. A list gives a name and then
    what is known of it, often in other words than the text. The heads then hardly attend there.
    """
    ids = sequence.ids.array
    text = ids[: len(is_missing)]
    name = np.array([ids[-1], token], ids.dtype)
    if any(np.count_nonzero(text == part) > RARE * len(ids) for part in name):
        return None
    mentions = occurrences(name, text) + 1
    return int(mentions[0]) if len(mentions) == 1 and is_missing[mentions[0]] else None


def attended_spot(sequence: Sequence, attention: np.ndarray, is_missing: np.ndarray) -> int | None:
    """Return the token that draws the most attention, if it is missing and draws enough.

    The leading tokens do not count: a head attends to them when it looks for nothing.
    """
    spot = sequence.num_leading + int(attention[sequence.num_leading :].argmax())
    if spot >= len(is_missing) or not is_missing[spot]:
        return None
    around = slice(max(spot - SPOT, 0), min(spot + SPOT + 1, len(is_missing)))
    ids = sequence.ids.array
    follows_lead = np.array_equal(ids[spot - LEAD : spot], ids[-LEAD:])
    least = LEAST_ATTENTION_AFTER_LEAD if follows_lead else LEAST_ATTENTION
    return spot if attention[around] @ is_missing[around] >= least else None
